"""Real schedulers, caches and placement on a virtual clock. Only the model is left out."""

import heapq
import itertools
from dataclasses import dataclass
from types import SimpleNamespace

import msgspec
import numpy as np

from breakeven_core.cost import StepShape, attention_pairs
from breakeven_core.fleet import Fleet, Job, Replica
from breakeven_core.hashing import as_tokens, block_digests, block_keys, root_digest
from breakeven_core.protocol import CacheEvent, CacheLayout, ServedRequest
from breakeven_core.shadow_fleet import ShadowFleet
from breakeven_engine.cache import PrefixCache
from breakeven_engine.engine import Engine, StepResult
from breakeven_engine.messages import Sampling, Submit
from breakeven_engine.scheduler import Scheduler
from breakeven_engine.sharing import saved_tokens
from tests.support.scripted_engine import COST

EVENT_SECONDS = 0.05
HEADER = as_tokens([1, 2, 3])


@dataclass
class Chats:
    """Conversations under a few system prompts, some far more popular than others."""

    count: int
    per_second: float
    turns: int = 5
    system_prompts: int = 4
    system_tokens: int = 400
    question_tokens: int = 150
    reply_tokens: int = 200
    think_seconds: float = 10
    seed: int = 0

    def __iter__(self):
        """Each as (start, system prompt, [(question, reply, pause)])."""
        random = np.random.default_rng(self.seed)

        def text(length):
            return as_tokens(random.integers(4, 30_000, int(length) + 1).tolist())

        systems = [text(self.system_tokens) for _ in range(self.system_prompts)]
        popularity = 1 / np.arange(1, len(systems) + 1)
        for start in np.cumsum(random.exponential(1 / self.per_second, self.count)):
            turns = [
                (
                    text(random.exponential(self.question_tokens)) + HEADER,
                    text(self.reply_tokens * random.uniform(0.2, 1.8)),
                    random.exponential(self.think_seconds),
                )
                for _ in range(random.integers(1, 2 * self.turns))
            ]
            system = systems[random.choice(len(systems), p=popularity / popularity.sum())]
            yield float(start), system, turns


class _PricedRunner:
    overlaps, description, graphs = False, "simulated", 0

    def __init__(self, replies):
        self.replies, self.seconds, self.unread = replies, 0, 0

    def launch(self, plan):
        shape = StepShape(
            prefill_tokens=sum(chunk.end - chunk.start for chunk in plan.prefills),
            prefill_pairs=sum(attention_pairs(chunk.start, chunk.end) for chunk in plan.prefills),
            decode_tokens=len(plan.decodes),
            decode_pairs=sum(chunk.end for chunk in plan.decodes) - saved_tokens(plan.shared),
        )
        self.unread += saved_tokens(plan.shared)
        self.seconds = COST.seconds(shape)
        sampled = (chunk.sequence for chunk in (*plan.decodes, *plan.prefills) if chunk.samples)
        tokens = [self.replies[sequence.id][sequence.output_tokens] for sequence in sampled]
        result = StepResult(tokens, None, {}, self.seconds, 0)
        return SimpleNamespace(result=lambda: result)


class SimulatedFleet:
    """`layout` is each engine's. `served` lists (finish time, request) after `run`."""

    def __init__(self, layout, engines, *, caching, routers=2, shares_decode=False):
        self.layout, self.served = layout, []
        self._replies, self._open, self._queue, self._now = {}, {}, [], 0.0
        self._numbers, self._random = itertools.count(), np.random.default_rng(0)
        self.engines = {}
        for name in map(str, range(engines)):
            cache = PrefixCache(layout, caching)
            scheduler = Scheduler(cache, 256, 8192, 0 if shares_decode else None)
            self.engines[name] = Engine(scheduler, _PricedRunner(self._replies), 1 << 20)
            self.engines[name].costs = SimpleNamespace(model=COST, add=lambda *_: None)
        self._routers = [
            (Fleet(), {name: Replica(name) for name in self.engines}) for _ in range(routers)
        ]
        self._stepping = set()
        self._publish(0)

    @property
    def total_layout(self) -> CacheLayout:
        blocks = self.layout.capacity_blocks * len(self.engines)
        return msgspec.structs.replace(self.layout, capacity_blocks=blocks)

    def run(self, chats):
        for start, system, turns in chats:
            self._at(start, self._send, system, len(system), turns)
        self._at(EVENT_SECONDS, self._publish, 1)
        while self._queue:
            self._now, _, action, arguments = heapq.heappop(self._queue)
            action(*arguments)
        return self

    def _at(self, time, action, *arguments):
        heapq.heappush(self._queue, (time, next(self._numbers), action, arguments))

    def _publish(self, sequence):
        for name, engine in self.engines.items():
            changed = engine.changes()
            event = CacheEvent(
                sequence, changed.state, not sequence, changed.stored, changed.removed
            )
            for _, replicas in self._routers:
                assert replicas[name].apply(event, self._now)
        if sequence and self._queue:
            self._at(self._now + EVENT_SECONDS, self._publish, sequence + 1)

    def _keys(self, tokens):
        root = root_digest(self.layout.seed, "")
        return block_keys(block_digests(tokens, self.layout.block_size, root))

    def _send(self, history, system_tokens, turns):
        (question, reply, _), number = turns[0], next(self._numbers)
        prompt = history + question
        keys, points = self._keys(prompt), (system_tokens, len(prompt) - len(HEADER))
        fleet, replicas = self._routers[self._random.integers(len(self._routers))]
        job = Job(len(prompt), lambda _: keys, points)
        booking = fleet.book(job, list(replicas.values()), self._now)
        name = booking.replica.name
        self._replies[number] = reply
        self._open[number] = SimpleNamespace(
            fleet=fleet, booking=booking, prompt=prompt, turns=turns, sent=self._now, first=None
        )
        self.engines[name].submit(
            Submit(number, prompt.tobytes(), Sampling(len(reply)), "", points)
        )
        if name not in self._stepping:
            self._stepping.add(name)
            self._at(self._now, self._step, name)

    def _step(self, name, outputs=()):
        """Delivers what the last step made, and starts the next."""
        for output in outputs:
            request = self._open[output.id]
            request.first = request.first or self._now
            if output.finish_reason:
                self._finish(self._open.pop(output.id), output.cached_tokens)
                del self._replies[output.id]
        engine = self.engines[name]
        if engine.busy:
            outputs = engine.step()
            self._at(self._now + engine.runner.seconds, self._step, name, outputs)
        else:
            self._stepping.remove(name)

    def _finish(self, request, cached_tokens):
        (_, reply, pause), *later = request.turns
        keys, points = self._keys(request.prompt + reply[:-1]), request.booking.job.resume_points
        request.fleet.finish(request.booking, keys, len(reply))
        served = ServedRequest(
            prompt_tokens=len(request.prompt),
            output_tokens=len(reply),
            cached_tokens=cached_tokens,
            keys=np.array(keys, "<u8").tobytes(),
            resume_points=points,
            engine=request.booking.replica.name,
            started_ago=self._now - request.sent,
            first_token_seconds=request.first - request.sent,
            seconds=self._now - request.sent,
        )
        self.served.append((self._now, served))
        if later:
            self._at(self._now + pause, self._send, request.prompt + reply, points[0], later)


def hit_rates(layout, engines, chats):
    """What the shadow says while caching is off, and what the same chats hit with it on."""
    off, on = (SimulatedFleet(layout, engines, caching=mode).run(chats) for mode in (False, True))
    shadow = ShadowFleet(off.total_layout, engines)
    shadow.routers = 2
    predicted = sum(shadow.serve(request, time, COST).tokens for time, request in off.served)
    tokens = sum(request.prompt_tokens for _, request in on.served)
    return predicted / tokens, sum(request.cached_tokens for _, request in on.served) / tokens
