"""The order of copies and steps, on simulated streams that run their work as late as they may."""

import contextlib
import random
from types import SimpleNamespace

import pytest
import torch

from breakeven_engine.kernels.inputs import Geometry, Memory
from breakeven_engine.runner import mover
from breakeven_engine.sequence import Chunk, Plan

PAGES, ROWS, BLOCK = 6, 5, 16


class Streams:
    """Each is a queue of calls. A moment passes when its stream has been run up to it."""

    def __init__(self):
        self.queues, self.current = {"steps": [], "out": [], "in": []}, "steps"

    @contextlib.contextmanager
    def using(self, name):
        self.current = name
        yield
        self.current = "steps"

    def launch(self, call):
        self.queues[self.current].append(call)

    def moment(self, _):
        queue, passed = self.queues[self.current], []
        queue.append(lambda: passed.append(True))

        def wait():
            while not passed:
                queue.pop(0)()

        moment = type("Moment", (), {})()
        vars(moment).update(
            wait=wait, has_passed=lambda: bool(passed), hold_stream=lambda: self.launch(wait)
        )
        return moment


@pytest.mark.parametrize("seed", range(20))
def test_copies_beside_steps_give_what_doing_all_in_order_would(seed, monkeypatch):
    rng, streams, copy = random.Random(seed), Streams(), torch.Tensor.copy_
    memory = Memory(
        Geometry(BLOCK, 1, 1, 1, 4, torch.float32, 0, 1), PAGES, 1, 1, torch.device("cpu")
    )
    pool = memory.kv.zero_().view(PAGES, -1)
    pages = mover.PageMover(memory)
    arena = pages.arena(ROWS)
    pages._outward, pages._inward = "out", "in"
    monkeypatch.setattr(mover, "_BATCH_BYTES", 2 * memory.geometry.page_bytes)
    monkeypatch.setattr(mover, "Moment", streams.moment)
    monkeypatch.setattr(torch.cuda, "stream", streams.using)
    monkeypatch.setattr(
        torch.Tensor, "copy_", lambda to, source, **_: streams.launch(lambda: copy(to, source))
    )
    device, host = [0] * PAGES, [0] * ROWS
    for step in range(1, 200):
        some, rows = rng.sample(range(PAGES), 3), rng.sample(range(ROWS), 3)
        action = rng.choice(["out", "in", "step", "time passes"])
        if action == "out":
            pages.to_host(some, arena, rows)
            for page, row in zip(some, rows, strict=True):
                host[row] = device[page]
        elif action == "in":
            pages.to_device(arena, rows, some)
            for page, row in zip(some, rows, strict=True):
                device[page] = host[row]
        elif action == "step":
            sequence = SimpleNamespace(pages=some[:2], shared_tokens=0)
            pages.guard(Plan([], [Chunk(sequence, 3, BLOCK + 1, False, -1)], {0: some[2:]}))
            for page in some:
                streams.launch(lambda page=page, step=step: pool[page].fill_(step))
                device[page] = step
        else:
            with streams.using(rng.choice(list(streams.queues))):
                streams.moment(None).wait()
    for name in streams.queues:
        with streams.using(name):
            streams.moment(None).wait()
    assert pool[:, 0].tolist() == device
    assert arena.view("float32")[:, 0].tolist() == host
