import tracemalloc
from collections import OrderedDict
from itertools import takewhile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from breakeven_core.hashing import as_tokens, block_digests, block_keys
from breakeven_core.protocol import CacheLayout
from breakeven_core.shadow import ShadowCache
from tests.support.traffic import fresh_keys, sessions


def keys_of(blocks):
    """One token stands for each block."""
    return block_keys(block_digests(as_tokens(blocks), 1, b""))


def hit(shadow, blocks, reply=(), resume_points=()):
    keys = np.array(keys_of([*blocks, *reply]), "<u8").tobytes()
    return shadow.serve(keys, 16 * len(blocks) + 1, resume_points).tokens / 16


def dense(capacity=1000):
    return ShadowCache(CacheLayout("", 16, capacity))


def hybrid(capacity=1000):
    return ShadowCache(CacheLayout("", 16, capacity, checkpoint_blocks=10))


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.integers(0, 30), st.lists(st.lists(st.integers(0, 1), max_size=12), max_size=40))
def test_for_vllm_it_hits_exactly_what_a_plain_lru_of_blocks_hits(capacity, prompts):
    shadow, plain = ShadowCache(CacheLayout("", 16, capacity, plain_lru=True)), OrderedDict()
    for prompt in prompts:
        keys = keys_of(prompt)
        assert hit(shadow, prompt) == len(list(takewhile(plain.__contains__, keys)))
        for key in reversed(keys):
            plain[key] = None
            plain.move_to_end(key)
        while len(plain) > capacity:
            plain.popitem(last=False)
        assert shadow.used_blocks == len(plain)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    st.sampled_from([dense, hybrid]),
    st.integers(0, 80),
    st.lists(st.tuples(st.lists(st.integers(0, 1), max_size=12), st.integers(0, 9)), max_size=40),
)
def test_its_journal_accounts_for_all_that_it_holds_while_requests_overlap(
    cache, capacity, requests
):
    shadow, held = cache(capacity), set()

    def journal(keys, stored):
        keys = set(np.frombuffer(keys, "<u8").tolist())
        assert held.isdisjoint(keys) if stored else held >= keys
        held.symmetric_difference_update(keys)

    shadow.journal = journal
    for now, (prompt, seconds) in enumerate(requests):
        keys = np.array(keys_of(prompt), "<u8").tobytes()
        shadow.serve(keys, 8 * len(prompt) + 1, [32], (now, now + seconds))
        assert sum(10 if key & 1 else 1 for key in held) == shadow.used_blocks <= capacity


def test_the_block_with_a_prompts_last_token_never_hits():
    shadow, keys = dense(), np.array(keys_of([1, 2]), "<u8").tobytes()
    assert [shadow.serve(keys, 32).tokens for _ in range(2)] == [0, 16]


@pytest.mark.parametrize("cache", [dense, hybrid])
def test_a_second_turn_hits_the_first_reply(cache):
    shadow = cache()
    hit(shadow, [1, 2], reply=[3, 4, 5])
    assert hit(shadow, [1, 2, 3, 4, 5, 6]) == 5


def test_a_hybrid_hits_a_shared_prefix_only_once_it_has_a_checkpoint():
    shadow = hybrid()
    assert [hit(shadow, [1, 2, 3, own, own]) for own in (7, 8, 9)] == [0, 0, 3]
    shadow = hybrid()
    assert [hit(shadow, [1, 2, 3, own, own], resume_points=[50]) for own in (7, 8)] == [0, 3]


def test_checkpoints_take_up_capacity():
    for cache, expected in ((dense, 10), (hybrid, 0)):
        shadow = cache(capacity=35)
        for first in (1, 2, 3):
            hit(shadow, [first] * 10)
        assert hit(shadow, [1] * 10) == expected


def test_scaling_down_forgets_the_oldest():
    shadow = dense(20)
    hit(shadow, [1] * 10), hit(shadow, [2] * 10)
    shadow.resize(10)
    assert (hit(shadow, [2] * 10), hit(shadow, [1] * 10)) == (10, 0)


@pytest.mark.parametrize("capacity", [30_000, 3_000_000])
def test_a_sample_of_the_blocks_gives_the_hit_rate_within_two_points(capacity):
    requests = [r for _, r in sessions(5, 3000, lambda _: 2, lambda _: 0.8, block_size=16)]
    layout = CacheLayout("", 16, capacity)
    exact, sampled = ShadowCache(layout), ShadowCache(layout, max_bytes=5 * capacity**0.9)
    error = sum(
        sampled.serve(r.keys, r.prompt_tokens).tokens - exact.serve(r.keys, r.prompt_tokens).tokens
        for r in requests
    )
    assert (exact.stride, sampled.stride >= 8) == (1, True)
    assert abs(error) / sum(r.prompt_tokens for r in requests) < 0.02


@pytest.mark.parametrize(("blocks", "checkpoint_blocks"), [(2, 0), (500, 0), (50, 1)])
def test_its_memory_is_bounded_whatever_the_capacity(blocks, checkpoint_blocks):
    random, limit = np.random.default_rng(0), 256 << 10
    tracemalloc.start()
    shadow = ShadowCache(CacheLayout("", 16, 1 << 40, checkpoint_blocks), max_bytes=limit)
    for _ in range(5000):
        shadow.serve(fresh_keys(random, blocks).tobytes(), 16 * blocks + 1)
    used, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert used < 1.25 * limit
