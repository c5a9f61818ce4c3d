"""The engine's Prometheus metrics, read from its state at each scrape."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Gauge, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from breakeven_engine.server.worker_client import WorkerClient

_PREFIX = "breakeven_engine_"
_COUNTERS = {
    "prompt_tokens": "Prompt tokens served.",
    "cached_tokens": "Prompt tokens that hit the cache.",
    "output_tokens": "Tokens generated.",
    "preemptions": "Requests that gave up their memory to older ones.",
    "step_seconds": "Time spent in model steps.",
    "cache_seconds": "Time by which cache-only work delayed steps.",
    "taxed_seconds": "What the work done with caching on would have taken with it off.",
}
_TIER_COUNTERS = {
    "hit_tokens": "Prompt tokens that a tier spared the engine.",
    "written_blocks": "Blocks written to a tier.",
    "failures": "Reads and writes of a tier that failed.",
}
_TIER_GAUGES = {
    "capacity_blocks": "Blocks that a tier can hold.",
    "used_blocks": "Blocks that a tier holds.",
    "writing": "1 while a tier's hits repay writing to it.",
    "read_seconds_per_block": "A tier's measured read time.",
}


class Metrics(Collector):
    def __init__(self, worker: WorkerClient) -> None:
        self._worker = worker
        self.registry = CollectorRegistry()
        self.registry.register(self)
        self.open_requests = Gauge(
            f"{_PREFIX}open_requests",
            "Requests that the server holds, counted once for each of their replies.",
            registry=self.registry,
        )
        self.first_token = Histogram(
            f"{_PREFIX}time_to_first_token_seconds",
            "From a request's arrival to its first token.",
            buckets=[0.005 * 2**power for power in range(15)],
            registry=self.registry,
        )

    def collect(self) -> Iterator[Metric]:
        if not self._worker.loaded.is_set():
            return
        state = self._worker.state
        for name, meaning in _COUNTERS.items():
            yield CounterMetricFamily(_PREFIX + name, meaning, getattr(state.counters, name))
        load, layout = state.load, state.layout
        for name, meaning, value in (
            ("caching_enabled", "1 while prefix caching is on.", state.caching),
            ("running_requests", "Requests that hold memory.", load.running),
            ("waiting_requests", "Requests in the queue.", load.waiting),
            ("used_blocks", "Cache blocks that running requests hold.", load.used_blocks),
            ("capacity_blocks", "Cache blocks in all.", layout.capacity_blocks),
            ("block_size_tokens", "Tokens per cache block.", layout.block_size),
            ("cuda_graphs", "CUDA graphs captured.", state.cuda_graphs),
        ):
            yield GaugeMetricFamily(_PREFIX + name, meaning, value)
        for family, names in (
            (CounterMetricFamily, _TIER_COUNTERS),
            (GaugeMetricFamily, _TIER_GAUGES),
        ):
            for name, meaning in names.items():
                metric = family(f"{_PREFIX}tier_{name}", meaning, labels=["tier"])
                for tier in state.tiers:
                    metric.add_metric([tier.name], getattr(tier, name))
                yield metric
