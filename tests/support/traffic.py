"""Seeded traffic as block keys, for replays that need no tokens."""

import heapq

import numpy as np

from breakeven_core.protocol import ServedRequest


def fresh_keys(random, count):
    return random.integers(1 << 63, size=count, dtype=np.uint64) * np.uint64(2)


def served(keys, prompt_tokens, output_tokens=1, resume_points=()):
    data = np.asarray(keys, "<u8").tobytes()
    return ServedRequest(prompt_tokens, output_tokens, 0, data, resume_points, "", 0, 0, 0)


def sessions(seed, seconds, rate, reuse, *, block_size=64, turns=6, think_seconds=20):
    """Yields (time, request), at about `rate(time)` a second.

    Each session has a system prompt and `turns` growing turns. With chance `1 - reuse(time)` a
    request has its usual length but shares nothing, so that only the reuse varies.
    """
    random = np.random.default_rng(seed)
    system = fresh_keys(random, 1024 // block_size)
    due, now = [], 0.0
    while now < seconds:
        now += random.exponential(turns / rate(now))
        heapq.heappush(due, (now, turns, system.tobytes()))
        while due and due[0][0] <= min(now, seconds):
            time, left, history = heapq.heappop(due)
            question = fresh_keys(random, 1 + int(random.lognormal(6.5, 1)) // block_size)
            reply = fresh_keys(random, 1 + int(random.exponential(150)) // block_size)
            keys = np.concatenate([np.frombuffer(history, np.uint64), question, reply])
            if left > 1:
                later = time + random.exponential(think_seconds)
                heapq.heappush(due, (later, left - 1, keys.tobytes()))
            if random.random() >= reuse(time):
                keys = fresh_keys(random, len(keys))
            output_tokens = len(reply) * block_size
            yield time, served(keys, len(keys) * block_size - output_tokens + 1, output_tokens)
