"""Where a vLLM model's tax comes from, and when the operator must measure it. Pure."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from hashlib import sha256

from breakeven_core.cache_benchmark import CacheBenchmark, CacheBenchmarkSpec
from breakeven_core.decision import percent, window_seconds
from breakeven_core.measurement import Measurement
from breakeven_core.resources import ServedModel
from breakeven_core.traffic_shape import MIN_REQUESTS, TrafficShape
from breakeven_operator.kinds import CACHE_BENCHMARK, SERVED_MODEL, Object, Owner
from breakeven_operator.status import Verdict

# From one benchmark of a model to the next: an hour by default, doubled after each failure.
_PAUSE_WINDOWS = 12
_LONGEST_PAUSE = timedelta(days=1)
_KEPT_BENCHMARKS = 6  # enough failures to reach the longest pause
_NO_ROOM = ("Unschedulable", "NoRoom", "GaveWay")
_OR_GIVE_IT = "or set spec.caching.tax to a figure that `breakeven bench` measured elsewhere"


def setup_of(model: ServedModel, image: str) -> str:
    """A digest of what the tax depends on, apart from the GPU's type and the traffic."""
    measured = {"model", "revision", "runtime", "vllm", "engine", "gpus"}
    spec = model.spec.model_dump(include=measured, exclude_defaults=True)
    return sha256(json.dumps([spec, image], sort_keys=True).encode()).hexdigest()[:16]


@dataclass(frozen=True, slots=True)
class TaxSource:
    model: ServedModel
    setup: str
    benchmarks: Sequence[CacheBenchmark]
    """Those of the namespace that name the model or have its setup, oldest first."""
    own: frozenset[str]
    """The names of those that the operator started for this model."""
    devices: frozenset[str]
    shape: TrafficShape | None

    @property
    def measured(self) -> Measurement | None:
        return self._measurement(self._source) if self._source else None

    def next_benchmark(self, now: datetime) -> Object | None:
        """The one that is due, once the engines are settled and no other runs."""
        spec, source = self.model.spec, self._source
        switched_on = spec.caching.benchmark == "Auto" and spec.caching.tax is None
        if not switched_on or spec.paused or not self.shape or not self.devices or self._running:
            return None
        if source and self._is_like_the_traffic(source):
            return None
        if (retry := self._not_before) and now < retry:
            return None
        owner = Owner.of(SERVED_MODEL, self.model.metadata)
        # Asked twice, it gives the same name.
        history = [owner.uid, self.setup, *(each.metadata.uid or "" for each in self.benchmarks)]
        name = f"{owner.child_name()[:40]}-tax-{sha256(str(history).encode()).hexdigest()[:6]}"
        wanted = CacheBenchmarkSpec(
            served_model=owner.name,
            deadline=spec.caching.benchmark_deadline,
            **self.shape.as_settings().model_dump(by_alias=False),
        )
        metadata = owner.child_metadata("", "benchmark") | {"name": name}
        return CACHE_BENCHMARK.new(metadata, spec=wanted.model_dump(exclude_none=True))

    def surplus(self) -> list[str]:
        """The operator's old benchmarks, which can go."""
        ended = [
            each.metadata.name
            for each in self.benchmarks
            if each.metadata.name in self.own
            and each.status.completion_time
            and each is not self._source
        ]
        return ended[:-_KEPT_BENCHMARKS]

    def verdict(self, *, settled: bool) -> Verdict:
        """The `TaxKnown` condition."""
        spec = self.model.spec
        if spec.caching.tax is not None:
            return True, "Given", f"spec.caching.tax is {percent(spec.caching.tax)}"
        if self._source and (measured := self.measured):
            tax, name = measured.taxes.of(spec.caching.objective), self._source.metadata.name
            return True, "Measured", f"CacheBenchmark {name} measured a tax of {percent(tax)}"
        if self._running or (self._attempts and spec.caching.benchmark == "Auto"):
            return False, *self._about(self._running or self._attempts[-1])
        if spec.caching.benchmark == "Never":
            advice = f"create a CacheBenchmark for this model, {_OR_GIVE_IT}"
            return False, "BenchmarksOff", f"spec.caching.benchmark is Never: {advice}"
        if spec.paused:
            return False, "Paused", "spec.paused holds back the benchmark"
        if not self.shape:
            wait = f"a benchmark starts after {MIN_REQUESTS} requests, and takes their shape"
            return False, "AwaitingTraffic", wait
        if not settled:
            return False, "AwaitingRollout", "a benchmark starts once every engine is ready"
        return False, "Queued", "benchmarks run one at a time, and this model's is still to come"

    def _about(self, benchmark: CacheBenchmark) -> tuple[str, str]:
        status, who = benchmark.status, f"CacheBenchmark {benchmark.metadata.name}"
        retry = ""
        if status.completion_time and (due := self._not_before):
            retry = f"; it is tried again at {due:%Y-%m-%dT%H:%M:%SZ}, or when you delete it"
        if any(condition.reason in _NO_ROOM for condition in status.conditions):
            advice = f"make room for one more replica, {_OR_GIVE_IT}"
            return "NoSpareGPU", f"{advice}. {who}: {status.message}{retry}"
        if not status.completion_time:
            return "Benchmarking", f"{who} is measuring it"
        if status.result and Measurement.of(status.result, self.model.spec.caching.objective):
            devices = f"{status.result.device}, but the engines on {min(self.devices)}"
            return "OtherDevice", f"{who} ran on {devices}: set spec.nodeSelector{retry}"
        return "BenchmarkFailed", f"{who} gave no tax: {status.message}{retry}"

    def _is_like_the_traffic(self, benchmark: CacheBenchmark) -> bool:
        return bool(self.shape and not self.shape.is_far_from(TrafficShape.of(benchmark.spec)))

    def _measurement(self, benchmark: CacheBenchmark) -> Measurement | None:
        result = benchmark.status.result
        if not result or benchmark.status.setup != self.setup:
            return None
        # With no engine in sight, as just after the operator has started, any device may be theirs.
        if self.devices and result.device not in self.devices:
            return None
        return Measurement.of(result, self.model.spec.caching.objective)

    @property
    def _source(self) -> CacheBenchmark | None:
        """Not simply the newest: two models with one setup and unlike traffic would then measure
        in turns for ever."""
        name = self.model.metadata.name
        return max(
            filter(self._measurement, reversed(self.benchmarks)),
            key=lambda each: (self._is_like_the_traffic(each), each.spec.served_model == name),
            default=None,
        )

    @property
    def _running(self) -> CacheBenchmark | None:
        return next(
            (
                each
                for each in self.benchmarks
                if not each.status.completion_time
                and (each.metadata.name in self.own or each.status.setup == self.setup)
            ),
            None,
        )

    @property
    def _attempts(self) -> list[CacheBenchmark]:
        """The operator's own since the last that gave a tax, that one included."""
        since = self.benchmarks.index(self._source) if self._source else 0
        return [
            each
            for each in self.benchmarks[since:]
            if each.status.completion_time
            and each.status.setup == self.setup
            and (each.metadata.name in self.own or each is self._source)
        ]

    @property
    def _not_before(self) -> datetime | None:
        attempts = self._attempts
        if not attempts or not (ended := attempts[-1].status.completion_time):
            return None
        seconds = (
            _PAUSE_WINDOWS * window_seconds(self.model.spec.caching) * 2 ** (len(attempts) - 1)
        )
        return ended + timedelta(seconds=min(seconds, _LONGEST_PAUSE.total_seconds()))
