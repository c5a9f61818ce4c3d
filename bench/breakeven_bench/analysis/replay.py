"""One pass over a trace, through every cache, fleet and decision that the analysis compares."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, islice

from breakeven_bench.analysis import result
from breakeven_bench.analysis.decisions import Decisions
from breakeven_bench.analysis.deployment import (
    DEFAULT_ENGINE,
    TARGET_LOAD,
    Deployment,
    EngineModel,
    Question,
)
from breakeven_bench.analysis.simulator import Simulator, hit_in
from breakeven_bench.defaults import MOST_REPLICAS
from breakeven_bench.traces import Trace, TraceRequest
from breakeven_core.decision import Balance, percent
from breakeven_core.diagnosis import Diagnosis, Hits, miss_cause
from breakeven_core.errors import ConfigError
from breakeven_core.ledger import price
from breakeven_core.protocol import CacheLayout
from breakeven_core.shadow import ShadowCache

_SIZING_REQUESTS = 1000
_UNBOUNDED_TOKENS = 1 << 60
_SIZE_FACTORS = (1 / 4, 1, 4, 16)
_BLOCK_SIZES = (16, 64, 256, 1024, 2048)


class _Tally:
    """A shadow cache, and the tokens that have hit in it."""

    def __init__(self, layout: CacheLayout) -> None:
        self.cache = ShadowCache(layout)
        self.hit_tokens = self.last = 0.0
        self._block_size = layout.block_size

    def serve(self, request: TraceRequest) -> None:
        self.last = hit_in(self.cache, request.in_blocks_of(self._block_size)).tokens
        self.hit_tokens += self.last


class _Replay:
    def __init__(self, deployment: Deployment, question: Question, trace_block_size: int) -> None:
        self._deployment, self._spec = deployment, question.caching
        self._tax_is_a_bound = question.tax_is_a_bound
        self._tallies: dict[CacheLayout, _Tally] = {}
        replicas, each = deployment.replicas, deployment.cache_tokens
        counts = {1, 2, 4, 8} if replicas <= 4 else {1, replicas // 2, 2 * replicas}
        self._fleets = {n: Simulator(deployment, n) for n in sorted({replicas, *counts})}
        sizes = {int(replicas * each * factor) for factor in _SIZE_FACTORS}
        sizes |= {n * each for n in self._fleets}
        self._by_size = {size: self._tally(deployment.layout(size)) for size in sorted(sizes)}
        blocks = {size for size in _BLOCK_SIZES if size % trace_block_size == 0}
        self._by_block = {
            size: self._tally(deployment.layout(replicas * each, size))
            for size in sorted({deployment.block_size, *blocks})
        }
        dense = replace(deployment, checkpoint_tokens=0)
        self._ideal = self._tally(dense.layout(_UNBOUNDED_TOKENS))
        self._resumable = self._tally(deployment.layout(_UNBOUNDED_TOKENS))
        self._pooled = self._by_size[replicas * each]
        self._diagnosis = Diagnosis()
        self._decisions = Decisions(question.taxes, question.caching)
        self._output_tokens = 0
        self._batches = self._seconds = 0.0

    def serve(self, request: TraceRequest) -> None:
        deployment = self._deployment
        for tally in self._tallies.values():
            tally.serve(request)
        request = request.in_blocks_of(deployment.block_size)
        keys = request.keys.tolist()
        by_fleet = {n: fleet.serve(request, keys) for n, fleet in self._fleets.items()}

        hit = by_fleet[deployment.replicas]
        hits = Hits(self._ideal.last, self._resumable.last, self._pooled.last, hit.tokens)
        cause = miss_cause(deployment.replicas)
        self._diagnosis.add(request.prompt_tokens, hits, request.flaws, cause)
        batch = self._fleets[deployment.replicas].batch
        work = price(deployment.cost, batch, request.prompt_tokens, request.output_tokens, hit)
        self._decisions.add(work, request.time)
        self._output_tokens += request.output_tokens
        self._batches += batch
        self._seconds = request.time

    def conclude(self, trace: Trace) -> result.Analysis:
        deployment, decisions, spec = self._deployment, self._decisions, self._spec
        decisions.step()
        total, misses = decisions.total, self._diagnosis.misses()
        if misses is None:
            raise ConfigError("every prompt in the trace is empty")
        timed = trace.timed and self._seconds > 0
        untaxed = Balance(total, spec.objective, 0)
        repaid = untaxed.net_seconds / ((untaxed.seconds - untaxed.net_seconds) or 1)
        notes = trace.notes()
        if (stride := self._ideal.cache.stride) > 1:
            notes.append(f"To bound memory, the largest caches follow one block in {stride}.")
        return result.Analysis(
            requests=int(total.requests),
            prompt_tokens=int(total.prompt_tokens),
            output_tokens=self._output_tokens,
            seconds=self._seconds if timed else None,
            ideal_hit_rate=self._rate(self._ideal.hit_tokens),
            hit_rate=untaxed.hit_rate,
            prefill_share=Balance(total, "Throughput", 0).prefill_share,
            highest_repaid_tax=max(repaid, 0),
            message=self._message(untaxed, repaid),
            verdict=decisions.given.verdict(total, timed) if decisions.given else None,
            assumptions=result.Assumptions(
                engine=deployment.source,
                replicas=deployment.replicas,
                cache_tokens=deployment.cache_tokens,
                block_size=deployment.block_size,
                checkpoint_tokens=deployment.checkpoint_tokens,
                decode_batch=round(self._batches / total.requests, 1),
                objective=spec.objective,
                window=spec.window,
                min_dwell=spec.min_dwell,
            ),
            by_cache_size=[
                result.BySize(cache_tokens=size, hit_rate=self._rate(tally.hit_tokens))
                for size, tally in self._by_size.items()
            ],
            by_block_size=[
                result.ByBlock(block_size=size, hit_rate=self._rate(tally.hit_tokens))
                for size, tally in self._by_block.items()
            ],
            by_replicas=[self._by_replicas(fleet, timed) for fleet in self._fleets.values()],
            by_tax=decisions.verdicts(timed),
            timeline=decisions.timeline if timed else [],
            decisions=decisions.given.flips if decisions.given and timed else [],
            misses=misses,
            notes=notes,
        )

    def _tally(self, layout: CacheLayout) -> _Tally:
        return self._tallies.setdefault(layout, _Tally(layout))

    def _rate(self, hit_tokens: float) -> float:
        return max(hit_tokens, 0) / self._decisions.total.prompt_tokens

    def _by_replicas(self, fleet: Simulator, timed: bool) -> result.ByReplicas:
        one_cache = self._by_size[fleet.replicas * self._deployment.cache_tokens]
        return result.ByReplicas(
            replicas=fleet.replicas,
            hit_rate=self._rate(fleet.hit_tokens),
            round_robin_hit_rate=self._rate(fleet.round_robin_hit_tokens),
            one_cache_hit_rate=self._rate(one_cache.hit_tokens),
            load=fleet.work_seconds / self._seconds / fleet.replicas if timed else None,
        )

    def _message(self, untaxed: Balance, repaid: float) -> str:
        if given := self._decisions.given:
            balance = replace(untaxed, tax=given.tax)
            if self._tax_is_a_bound and not balance.pays:
                return (
                    f"Caching pays if its tax is below {percent(max(repaid, 0))}, but the "
                    f"benchmark shows only that it is below {percent(given.tax)}: run it with "
                    "more --rounds."
                )
            return f"Caching {'pays' if balance.pays else 'does not pay'}: {balance}."
        if repaid <= 0:
            return "Caching does not pay at any tax: nothing would hit."
        return (
            f"Caching pays if its tax is below {percent(repaid)}: the hit rate would be "
            f"{percent(untaxed.hit_rate)}. `breakeven bench` measures the tax."
        )


def analyze(trace: Trace, question: Question) -> result.Analysis:
    requests = iter(trace)
    first = list(islice(requests, _SIZING_REQUESTS))
    deployment = _deployment(question, trace, first)
    replay = _Replay(deployment, question, first[0].block_size)
    clock = 0.0
    for request in chain(first, requests):
        if not trace.timed:
            request.time = clock
            clock += deployment.seconds_at_full_load(request) / deployment.replicas / TARGET_LOAD
        replay.serve(request)
    return replay.conclude(trace)


def _deployment(question: Question, trace: Trace, first: Sequence[TraceRequest]) -> Deployment:
    engine, header, finest = question.engine, trace.header, first[0].block_size
    if header and not engine:
        blocks = header.block_size, header.capacity_blocks, header.checkpoint_blocks
        engine = EngineModel("the engines that served it", header.cost, CacheLayout("", *blocks))
    engine = engine or DEFAULT_ENGINE
    layout = engine.layout
    if question.block_size and question.block_size % finest:
        raise ConfigError(
            f"--block-size {question.block_size} must be a multiple of {finest}, "
            "the size of the trace's own blocks"
        )
    checkpoint_tokens = question.checkpoint_tokens
    if checkpoint_tokens is None:
        checkpoint_tokens = layout.checkpoint_blocks * layout.block_size
    deployment = Deployment(
        source=engine.source,
        cost=engine.cost,
        replicas=1,
        cache_tokens=question.cache_tokens or layout.capacity_blocks * layout.block_size,
        block_size=question.block_size or -(-layout.block_size // finest) * finest,
        checkpoint_tokens=checkpoint_tokens,
    )
    replicas = question.replicas or (header and header.replicas) or deployment.replicas_for(first)
    return replace(deployment, replicas=min(replicas, MOST_REPLICAS))
