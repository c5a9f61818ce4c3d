"""Starts the CacheBenchmarks that give a vLLM model its tax, and clears away old ones."""

import pydantic

from breakeven_core.cache_benchmark import CacheBenchmark
from breakeven_core.resources import ServedModel
from breakeven_core.traffic_shape import TrafficShape
from breakeven_operator.kept_templates import vllm_image
from breakeven_operator.kinds import CACHE_BENCHMARK, Object, is_automatic
from breakeven_operator.tax_source import TaxSource, setup_of
from breakeven_operator.worker import Context
from breakeven_operator.workloads import Workload
from breakeven_operator.writer import Writer, now


class BenchmarkStarter:
    def __init__(self, writer: Writer, context: Context) -> None:
        self._writer, self._context = writer, context
        self.devices: frozenset[str] = frozenset()
        self.shape: TrafficShape | None = None

    def source(self, model: ServedModel, engines: Workload) -> TaxSource:
        owner = self._writer.owner
        setup = setup_of(model, vllm_image(model, engines.deployment))
        bodies = [
            body
            for body in self._context.cache.all(CACHE_BENCHMARK)
            if body["metadata"]["namespace"] == owner.namespace
            and (body["status"].get("setup") == setup or owner.owns(body))
        ]
        bodies.sort(key=lambda body: body["metadata"]["creationTimestamp"])
        own = frozenset(body["metadata"]["name"] for body in bodies if owner.owns(body))
        benchmarks = list(filter(None, map(_parse, bodies)))
        return TaxSource(model, setup, benchmarks, own, self.devices, self.shape)

    async def converge(self, model: ServedModel, engines: Workload) -> None:
        source = self.source(model, engines)
        for name in source.surplus():
            await self._writer.delete(CACHE_BENCHMARK, name)
        if engines.is_settled and (benchmark := source.next_benchmark(now())):
            async with self._context.benchmark_turn:
                if not any(map(_has_the_turn, self._context.cache.all(CACHE_BENCHMARK))):
                    await self._writer.converge(CACHE_BENCHMARK, benchmark)


def _has_the_turn(benchmark: Object) -> bool:
    """A user's own may wait for ever, as for a model that does not exist."""
    phase = benchmark["status"].get("phase")
    return phase == "Running" or (is_automatic(benchmark) and phase not in ("Succeeded", "Failed"))


def _parse(body: Object) -> CacheBenchmark | None:
    try:
        return CacheBenchmark.model_validate(body, extra="ignore")
    except pydantic.ValidationError:  # written under a newer CRD
        return None
