"""Mooncake's conversation trace (github.com/kvcache-ai/Mooncake), and the figures of a replay."""

import json
from collections import OrderedDict
from itertools import takewhile
from typing import NamedTuple

import numpy as np

TRACE_BLOCK = 512


class Line(NamedTuple):
    timestamp: int
    input_length: int
    output_length: int
    hash_ids: list[int]


def read(path):
    with path.open() as lines:
        return [Line(**json.loads(line)) for line in lines]


def pooled_hit_rate(lines, cache_tokens, skip=0):
    """What one LRU cache hits. The first `skip` lines only warm it."""
    cache, hits = OrderedDict(), []
    for line in lines:
        whole = line.hash_ids[: line.input_length // TRACE_BLOCK]
        hits.append(TRACE_BLOCK * len(list(takewhile(cache.__contains__, whole))))
        for block in reversed(whole):
            cache[block] = None
            cache.move_to_end(block)
        while len(cache) * TRACE_BLOCK > cache_tokens:
            cache.popitem(last=False)
    return sum(hits[skip:]) / sum(line.input_length for line in lines[skip:])


def report(name, requests):
    """Each request is (TTFT, seconds in all, prompt tokens, those that hit)."""
    first, whole, prompt, cached = np.array(requests).T
    p50, p90, p99 = np.percentile(first, [50, 90, 99])
    print(
        f"{name:24} TTFT p50 {p50:5.2f} s, p90 {p90:5.2f} s, p99 {p99:5.2f} s; "
        f"mean latency {whole.mean():5.2f} s; hit rate {cached.sum() / prompt.sum():.1%}",
        flush=True,
    )


def report_replies(name, replies):
    if errors := [reply.error for reply in replies if reply.error]:
        print(f"{name}: {len(errors)} requests failed and are left out; the first: {errors[0]}")
    replies = [reply for reply in replies if not reply.error]
    report(
        name, [(r.ttft, r.ended_at - r.sent_at, r.prompt_tokens, r.cached_tokens) for r in replies]
    )
