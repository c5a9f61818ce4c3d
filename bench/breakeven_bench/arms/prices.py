"""Fits a cost model to an engine that cannot time its own steps, by timing it from outside."""

import itertools
from statistics import fmean

from breakeven_bench.arms.workload import Shape, Workload
from breakeven_bench.client import Client
from breakeven_bench.load import at_concurrency, summarize
from breakeven_core.cost import CostModel, StepShape, attention_pairs
from breakeven_core.cost_fit import CostFit

_MOST_OUTPUT_TOKENS = 64
_REPEATS = 2


async def measure_cost(client: Client, workload: Workload, most_streams: int) -> CostModel:
    """Batch, prompt and reply each take a small and a large size, to tell the prices apart."""
    typical = round(fmean(shape.prompt_tokens for shape in workload.shapes))
    fit, most_output = (
        CostFit(),
        min(max(s.output_tokens for s in workload.shapes), _MOST_OUTPUT_TOKENS),
    )
    sizes = {1, most_streams}, {max(typical // 4, 1), typical}, {1, most_output}
    for _, streams, prompt, output in itertools.product(range(_REPEATS), *map(sorted, sizes)):
        requests = workload.batch([Shape(prompt, output, 0)] * streams, reuse=False).requests
        seconds = summarize(await at_concurrency(client, requests, streams)).seconds
        prefill = prompt, attention_pairs(0, prompt)
        decode = output - 1, attention_pairs(prompt, prompt + output - 1)
        fit.add(StepShape(output, *(streams * amount for amount in (*prefill, *decode))), seconds)
    fit.refit()
    return fit.model
