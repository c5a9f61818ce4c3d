"""Benchmark results with planted figures, for tests of what reads them."""

_PRICES = dict.fromkeys(("prefill_token", "prefill_pair", "decode_token", "decode_pair"), 1e-6)


def planted_summary(tax, *, verdict="TaxMeasured", device=""):
    interval = {"value": tax, "low": tax, "high": tax}
    effect = {"tax": interval, "benefit": interval, "verdict": verdict}
    result = {"concurrency": 1, "hitRate": 0.8, "throughput": effect, "ttft": effect}
    cost = {"step": 0.125, **_PRICES}
    return {"device": device, "message": "planted by a test", "results": [result], "cost": cost}
