"""One model's Prometheus metrics. docs/metrics.md describes them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from prometheus_client import Counter, Histogram, Metric
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from breakeven_core.fleet import Replica
from breakeven_core.protocol import ServedRequest
from breakeven_router.backlog import Backlog
from breakeven_router.link import EngineLink

_PREFIX = "breakeven_router_"
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 600)

_ENGINE_GAUGES: dict[str, tuple[str, Callable[[Replica], float]]] = {
    "open_requests": ("This router's requests there.", lambda r: r.open_requests),
    "running_requests": ("Requests in its batch.", lambda r: r.state.load.running),
    "waiting_requests": ("Requests in its queue.", lambda r: r.state.load.waiting),
    "queue_seconds": ("The prefill that it has yet to do.", lambda r: r.state.load.prefill_seconds),
    "kv_usage_ratio": (
        "The share of its cache that running requests hold.",
        lambda r: r.state.load.used_blocks / max(1, r.state.layout.capacity_blocks),
    ),
    "caching": ("1 if it caches prefixes.", lambda r: r.state.caching),
    "indexed_blocks": ("Blocks and checkpoints that it has cached.", lambda r: len(r.index)),
}


class RouteMetrics:
    def __init__(self, model: str, links: Mapping[str, EngineLink], backlog: Backlog) -> None:
        self.open_requests = 0
        self._backlog = backlog
        self._model = model
        self._links = links
        self._families: list[Collector] = []
        self._requests = self._counter("requests", "Ended requests, by HTTP status.", "code")
        self._retries = self._counter("retries", "Requests that an engine did not take.", "reason")
        self._resyncs = self._counter("resyncs", "Snapshots asked for to mend the index.", "reason")
        self._prompt = self._counter("prompt_tokens", "Prompt tokens.").labels(model)
        self._cached = self._counter("cached_tokens", "Prompt tokens that hit.").labels(model)
        self._predicted = self._counter(
            "predicted_cached_tokens", "Prompt tokens that the index expected to hit."
        ).labels(model)
        self._output = self._counter("output_tokens", "Generated tokens.").labels(model)
        self.unhashed = self._counter(
            "unhashed_requests", "Requests that the router could not tokenize."
        ).labels(model)
        self._first_token = self._histogram("time_to_first_token", "From arrival to first token.")
        self._seconds = self._histogram("request", "From arrival to the end of the reply.")

    def count_request(self, status: int) -> None:
        self._requests.labels(self._model, status).inc()

    def count_retry(self, reason: str) -> None:
        self._retries.labels(self._model, reason).inc()

    def count_resync(self, reason: str) -> None:
        self._resyncs.labels(self._model, reason).inc()

    def count_served(self, request: ServedRequest, predicted_tokens: int) -> None:
        self._prompt.inc(request.prompt_tokens)
        self._cached.inc(request.cached_tokens)
        self._predicted.inc(predicted_tokens)
        self._output.inc(request.output_tokens)
        self._first_token.observe(request.first_token_seconds)
        self._seconds.observe(request.seconds)

    def collect(self) -> Iterator[Metric]:
        for family in self._families:
            yield from family.collect()
        ready = [link.replica for link in self._links.values() if link.ready]
        queued = self._backlog.requests
        yield self._gauge("open_requests", "Requests in this router.", {(): self.open_requests})
        yield self._gauge("queued_requests", "Requests waiting in or for an engine.", {(): queued})
        states = {("ready",): len(ready), ("unready",): len(self._links) - len(ready)}
        yield self._gauge("engines", "Known engines.", states, "state")
        for name, (meaning, read) in _ENGINE_GAUGES.items():
            values = {(replica.name,): read(replica) for replica in ready}
            yield self._gauge(f"engine_{name}", meaning, values, "engine")

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        counter = Counter(_PREFIX + name, meaning, ["model", *labels], registry=None)
        self._families.append(counter)
        return counter

    def _histogram(self, name: str, meaning: str) -> Histogram:
        histogram = Histogram(
            f"{_PREFIX}{name}_seconds", meaning, ["model"], registry=None, buckets=_SECONDS
        )
        self._families.append(histogram)
        return histogram.labels(self._model)

    def _gauge(self, name: str, meaning: str, values: Mapping[Any, float], *labels: str) -> Metric:
        gauge = GaugeMetricFamily(_PREFIX + name, meaning, labels=["model", *labels])
        for label_values, value in values.items():
            gauge.add_metric([self._model, *label_values], value)
        return gauge


class AllRoutes(Collector):
    """Prometheus wants each family once, with the samples of every model together."""

    def __init__(self, routes: Sequence[RouteMetrics]) -> None:
        self._routes = routes

    def collect(self) -> Iterator[Metric]:
        for first, *others in zip(*(route.collect() for route in self._routes), strict=True):
            samples = [sample for family in (first, *others) for sample in family.samples]
            first.samples = [sample for sample in samples if not sample.name.endswith("_created")]
            yield first
