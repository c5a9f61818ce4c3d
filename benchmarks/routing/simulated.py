"""Placement rules on a virtual clock, over the whole conversation trace.

python -m benchmarks.routing.simulated conversation_trace.jsonl
"""

import sys
from itertools import count, groupby
from pathlib import Path
from random import Random

from benchmarks.routing import trace
from benchmarks.routing.engine import CACHE_TOKENS, SimulatedEngine
from breakeven_core.fleet import Fleet, Job, Replica
from breakeven_core.hashing import as_tokens, block_digests, block_keys, root_digest
from breakeven_core.protocol import CacheEvent
from breakeven_engine.messages import Sampling, Submit

BLOCK = 256  # the trace's own blocks are larger still


class Breakeven:
    def __init__(self, engines):
        self.replicas, self._fleet = [Replica(str(n)) for n in range(engines)], Fleet()

    def place(self, job, now):
        """The engine's number, and what to call with the reply's length."""
        booking = self._fleet.book(job, self.replicas, now)
        return int(booking.replica.name), lambda length: self._fleet.finish(booking, (), length)


class RoundRobin:
    def __init__(self, engines):
        self.replicas, self._engines, self._turn = [], engines, count()

    def place(self, job, now):
        return next(self._turn) % self._engines, lambda length: None


class LlmD(Breakeven):
    """llm-d's default scores: 3 × prefix share + 2 × short queue + 2 × free KV.

    It is given Breakeven's exact index. With `live`, it also counts each request in its engine's
    queue at once, where the real one waits for its next scrape.
    """

    def __init__(self, engines, live=True):
        super().__init__(engines)
        self._random, self._live = Random(0), live

    def place(self, job, now):
        keys = job.keys(None)
        loads = [replica.state.load for replica in self.replicas]
        shortest, longest = (pick(load.waiting for load in loads) for pick in (min, max))

        def score(number):
            replica, load = self.replicas[number], loads[number]
            prefix = replica.index.match(keys, len(keys)).matched / max(len(keys), 1)
            queue = 1 - (load.waiting - shortest) / max(longest - shortest, 1)
            free = 1 - load.used_blocks / replica.state.layout.capacity_blocks
            return 3 * prefix + 2 * queue + 2 * free, self._random.random()

        best = max(range(len(loads)), key=score)
        loads[best].waiting += self._live
        self.replicas[best].index.promise(keys)
        self.replicas[best].index.hand_over(keys)
        return best, lambda length: None


class Replay:
    """Requests with one timestamp are all placed before any engine reports again."""

    def __init__(self, routers, engines):
        self._routers, self._random = routers, Random(0)
        self._engines = [SimulatedEngine(BLOCK) for _ in range(engines)]
        self._clocks = [0.0] * engines
        self._open, self._first_token, self._results = {}, {}, []

    def run(self, lines, speed):
        numbers = count()
        for sequence, (timestamp, burst) in enumerate(groupby(lines, lambda line: line.timestamp)):
            now = timestamp / 1000 / speed
            for number, engine in enumerate(self._engines):
                self._work(number, now)
                changed = engine.changes()
                event = CacheEvent(
                    sequence, changed.state, not sequence, changed.stored, changed.removed
                )
                for router in self._routers:
                    if router.replicas:
                        router.replicas[number].apply(event, self._clocks[number])
            for line in burst:
                self._send(next(numbers), line, now)
        for number in range(len(self._engines)):
            self._work(number, now + 1e6)
        return self._results

    def _send(self, number, line, now):
        tokens = as_tokens()
        for block in line.hash_ids:
            tokens += as_tokens([block]) * trace.TRACE_BLOCK
        del tokens[line.input_length :]
        keys = block_keys(block_digests(tokens, BLOCK, root_digest("", "")))
        chosen, finish = self._random.choice(self._routers).place(
            Job(len(tokens), lambda _: keys), now
        )
        self._engines[chosen].submit(Submit(number, tokens.tobytes(), Sampling(line.output_length)))
        self._open[number] = now, line, finish

    def _work(self, number, until):
        engine, clock = self._engines[number], self._clocks[number]
        while engine.busy and clock < until:
            outputs, seconds = engine.advance(until - clock)
            clock += seconds
            for output in outputs:
                first_token = self._first_token.setdefault(output.id, clock)
                if output.finish_reason:
                    sent, line, finish = self._open.pop(output.id)
                    finish(line.output_length)
                    times = first_token - sent, clock - sent
                    self._results.append((*times, line.input_length, output.cached_tokens))
        self._clocks[number] = max(clock, until)


def main(path):
    lines = trace.read(path)
    for engines, speed in ((8, 2.5), (32, 7)):
        pooled = trace.pooled_hit_rate(lines, engines * CACHE_TOKENS)
        print(f"{engines} engines at {speed}×; one cache of their size hits {pooled:.1%}")
        arms = {
            "Breakeven": [Breakeven(engines)],
            "Breakeven, 2 routers": [Breakeven(engines) for _ in range(2)],
            "Breakeven, 3 routers": [Breakeven(engines) for _ in range(3)],
            "llm-d's rule": [LlmD(engines, live=False)],
            "the same, with no lag": [LlmD(engines, live=True)],
            "round robin": [RoundRobin(engines)],
        }
        for name, routers in arms.items():
            trace.report(name, Replay(routers, engines).run(lines, speed))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
