"""The step loop: plan, launch, collect, and the accounts that the caching decision reads."""

import time
import uuid
from dataclasses import dataclass
from typing import Protocol

import msgspec

from breakeven_core.cost import StepShape, attention_pairs
from breakeven_core.cost_fit import CostFit
from breakeven_core.hashing import Tokens, as_tokens
from breakeven_core.protocol import EngineCounters, EngineLoad, EngineState
from breakeven_engine.guides import Guides
from breakeven_engine.messages import Changed, Logprobs, Output, Sampling, Submit
from breakeven_engine.scheduler import Scheduler
from breakeven_engine.sequence import Plan, Sequence
from breakeven_engine.sharing import saved_tokens

# With nothing to compute, the loop sleeps this long, or it would keep the GIL from the tiers.
TIER_POLL_SECONDS = 0.001


@dataclass(slots=True)
class StepResult:
    tokens: list[int]
    """One for each chunk that samples, decodes first."""
    logprobs: list[Logprobs] | None
    prompt_logprobs: dict[Sequence, list[Logprobs]]
    seconds: float
    idle_seconds: float
    """How long the device had been waiting for the host when this step began."""


class Launched(Protocol):
    def result(self) -> StepResult: ...


class Runs(Protocol):
    overlaps: bool
    """Whether a step runs while the host plans the next one."""
    description: str

    @property
    def graphs(self) -> int: ...

    def launch(self, plan: Plan) -> Launched: ...


@dataclass(slots=True)
class _InFlight:
    plan: Plan
    launched: Launched
    caching: bool
    cache_seconds: float
    planning_cache_seconds: float
    after_a_pause: bool


class Engine:
    def __init__(self, scheduler: Scheduler, runner: Runs, max_model_len: int) -> None:
        self.scheduler = scheduler
        self.cache = scheduler.cache
        self.runner = runner
        self.max_model_len = max_model_len
        self.counters = EngineCounters()
        self.costs = CostFit()
        self.guides = Guides()
        self._boot_id = uuid.uuid4().hex
        self._sequences: dict[int, Sequence] = {}
        self._in_flight: _InFlight | None = None
        self._metered = 0.0
        self._paused = True
        self._planned_nothing = False

    @property
    def busy(self) -> bool:
        return bool(self._sequences or self._in_flight) or self.cache.lower.busy

    @property
    def waits_for_tiers(self) -> bool:
        return self._planned_nothing and (
            self.cache.lower.busy or any(each.restoring for each in self.scheduler.waiting)
        )

    def submit(self, request: Submit) -> None:
        """The server has checked that the request fits `max_model_len`."""
        tokens = as_tokens(request.tokens)
        sequence = Sequence(
            request.id, tokens, len(tokens), request.sampling, request.salt, request.resume_points
        )
        self._paused |= not self._sequences
        self._sequences[request.id] = sequence
        if request.grammar:
            self.guides.start(sequence, request.grammar)
        self.scheduler.add(sequence)

    def stop(self, request_id: int, output_tokens: int | None = None) -> None:
        if sequence := self._sequences.pop(request_id, None):
            if output_tokens is not None:
                del sequence.tokens[sequence.prompt_tokens + output_tokens :]
            self.scheduler.finish(sequence, keep=output_tokens is not None)
            if sequence.guided:
                self.guides.forget(sequence)

    def step(self) -> list[Output]:
        outputs = self._catch_up_guides() if self.guides else []
        self.cache.lower.poll()
        finished, self._in_flight = self._in_flight, self._launch()
        self._planned_nothing = not self._in_flight
        if not self.runner.overlaps:
            finished, self._in_flight = self._in_flight, None
        elif self._in_flight:
            self.cache.evict_ahead()
        return outputs + self._collect(finished) if finished else outputs

    def calibrate(self, longest_prompt: int) -> None:
        """Serves made-up requests, so that real ones find warm code and a cost model."""
        caching = self.cache.enabled
        self.scheduler.set_caching(False)
        timed = [(1, longest_prompt >> shift, Sampling(3)) for shift in (4, 2, 0)]
        timed.append((8, longest_prompt >> 5, Sampling(3)))
        warm_up = [
            (1, 8, Sampling(3, temperature=1, top_p=0.9, logprobs=1)),
            (1, 8, Sampling(3, temperature=1, min_p=0.1, presence_penalty=1, repetition_penalty=2)),
        ]
        if self.runner.overlaps:  # a GPU's first steps also allocate, and cost little to repeat
            warm_up += timed
        for work in (warm_up, timed):
            self.costs = CostFit()
            for requests, length, sampling in work:
                length = max(min(length, self.max_model_len - sampling.max_tokens), 1)
                sampling = msgspec.structs.replace(
                    sampling, max_tokens=min(sampling.max_tokens, self.max_model_len - length)
                )
                for number in range(requests):
                    self.submit(Submit(number, as_tokens([0] * length).tobytes(), sampling))
                while self.busy:
                    self.step()
        self.costs.refit()
        self.counters = EngineCounters()
        self.scheduler.preemptions = 0
        self.scheduler.set_caching(caching)

    def precompute(self, prefixes: list[Tokens]) -> None:
        """Caches these prefixes of whole blocks. The work counts as no request's."""
        for number, tokens in enumerate(prefixes):
            self.submit(Submit(number, (tokens + as_tokens([0])).tobytes(), Sampling(1)))
            while self._sequences or self._in_flight:
                self.step()
                time.sleep(TIER_POLL_SECONDS * self.waits_for_tiers)
        self.counters = EngineCounters()

    def changes(self) -> Changed:
        """What the cache has stored and removed since the last call."""
        if not self.cache.enabled:
            return Changed(self.state())
        with self.cache.meter:
            stored, removed = self.cache.pool.take_changes()
            tiers = self.cache.lower.take_changes()
        return Changed(self.state(), stored, removed, tiers=tiers)

    def snapshot(self) -> Changed:
        tiers = self.cache.lower.snapshot()
        return Changed(self.state(), self.cache.pool.keys(), snapshot=True, tiers=tiers)

    def state(self) -> EngineState:
        running, waiting, cost = self.scheduler.running, self.scheduler.waiting, self.costs.model
        self.counters.preemptions = self.scheduler.preemptions
        load = EngineLoad(
            running=len(running),
            waiting=len(waiting),
            prefill_seconds=sum(
                cost.prefill(sequence.computed, sequence.prompt_tokens)
                for sequence in self._sequences.values()
                if sequence.computed < sequence.prompt_tokens
            ),
            context_tokens=sum(len(sequence.tokens) for sequence in running),
            used_blocks=self.cache.pool.in_use,
        )
        return EngineState(
            boot_id=self._boot_id,
            caching=self.cache.enabled,
            toggles_live=True,
            max_model_len=self.max_model_len,
            layout=self.cache.layout,
            cost=cost,
            load=load,
            counters=self.counters,
            device=self.runner.description,
            cuda_graphs=self.runner.graphs,
            shares_decode=self.scheduler.least_shared_saving is not None,
            tiers=self.cache.lower.states(),
        )

    def _catch_up_guides(self) -> list[Output]:
        """A mask needs the last token, so under overlap a guided request takes every other step.

        Where such requests are most of a step, waiting for that step costs less.
        """
        outputs, step = [], self._in_flight
        if step:
            chunks = (*step.plan.decodes, *step.plan.prefills)
            if 2 * sum(chunk.samples and chunk.sequence.guided for chunk in chunks) > len(chunks):
                outputs, self._in_flight = self._collect(step), None
        for sequence, problem in self.guides.hand_out(idle=self._planned_nothing):
            self.stop(sequence.id)
            outputs.append(Output(sequence.id, 0, 0, "error", error=problem))
        return outputs

    def _launch(self) -> _InFlight | None:
        meter = self.cache.meter
        before = meter.seconds
        plan = self.scheduler.plan()
        if plan is None:
            return None
        spent, self._metered = meter.seconds - self._metered, meter.seconds
        planning = meter.seconds - before if plan.prefills else 0
        paused, self._paused = self._paused, False
        launched = self.runner.launch(plan)
        return _InFlight(plan, launched, self.cache.enabled, spent, planning, paused)

    def _collect(self, step: _InFlight) -> list[Output]:
        result = step.launched.result()
        self._account(step, result)
        for sequence, scores in result.prompt_logprobs.items():
            sequence.prompt_logprobs += scores
        outputs = []
        sampled = (c.sequence for c in (*step.plan.decodes, *step.plan.prefills) if c.samples)
        for index, (sequence, token) in enumerate(zip(sampled, result.tokens, strict=True)):
            if sequence.finished:
                continue
            output = Output(sequence.id, token, sequence.cached_tokens or 0)
            if not sequence.output_tokens:
                self._account_prompt(sequence, step.caching)
                output.prompt_logprobs = sequence.prompt_logprobs or None
            if result.logprobs and sequence.sampling.logprobs is not None:
                output.logprobs = result.logprobs[index]
            output.finish_reason = self.scheduler.record(sequence, token)
            if output.finish_reason:
                del self._sequences[sequence.id]
            if sequence.guided and output.finish_reason:
                self.guides.forget(sequence)
            elif sequence.guided:
                self.guides.advance(sequence, token)
            outputs.append(output)
        self.counters.output_tokens += len(outputs)
        return outputs

    def _account(self, step: _InFlight, result: StepResult) -> None:
        decodes, prefills, counters = step.plan.decodes, step.plan.prefills, self.counters
        unread = saved_tokens(step.plan.shared)
        shape = StepShape(
            prefill_tokens=sum(chunk.end - chunk.start for chunk in prefills),
            prefill_pairs=sum(attention_pairs(chunk.start, chunk.end) for chunk in prefills),
            decode_tokens=len(decodes),
            decode_pairs=sum(chunk.end for chunk in decodes) - unread,
        )
        self.costs.add(shape, result.seconds)
        counters.step_seconds += result.seconds
        counters.idle_seconds += 0 if step.after_a_pause else result.idle_seconds
        counters.decode_steps += bool(decodes)
        counters.decode_tokens += len(decodes)
        if step.caching:
            # Cache work that ran beside a step on the device delayed nothing.
            counters.cache_seconds += min(step.cache_seconds, result.idle_seconds)
            counters.cache_seconds += self.cache.lower.worked(result.seconds)
            counters.prefill_cache_seconds += min(step.planning_cache_seconds, result.idle_seconds)
            counters.taxed_seconds += result.seconds + unread * self.costs.model.decode_pair

    def _account_prompt(self, sequence: Sequence, caching: bool) -> None:
        counters, cost, hit = self.counters, self.costs.model, sequence.cached_tokens or 0
        counters.prompt_tokens += sequence.prompt_tokens
        counters.cached_tokens += hit
        if caching:
            counters.taxed_seconds += cost.prefill(0, hit)
            counters.taxed_prefill_seconds += cost.prefill(0, sequence.prompt_tokens)
