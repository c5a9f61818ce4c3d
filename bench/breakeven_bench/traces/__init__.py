"""Traffic from files, as a stream of requests whose prompts are block keys."""

from breakeven_bench.traces.request import TraceRequest
from breakeven_bench.traces.trace import Trace

__all__ = ["Trace", "TraceRequest"]
