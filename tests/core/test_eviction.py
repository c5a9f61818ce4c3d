import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.eviction import documents, hit_rate, pairs, scan
from breakeven_core.protocol import CacheLayout
from breakeven_core.recurrence import MOST_HANDICAP, Recurrence
from breakeven_core.shadow import KEY, ShadowCache
from breakeven_engine.cache.meter import Meter
from breakeven_engine.cache.pool import Pool


def gain_over_lru(prompts, tokens, checkpoint_blocks=0):
    prompts = sorted(prompts)
    lru, ours = (
        hit_rate(prompts, tokens, checkpoint_blocks, plain_lru=plain) for plain in (True, False)
    )
    return ours - lru


def serve(pool, digests):
    """As the engine does. Gives the blocks that hit."""
    matched = []
    while len(matched) < len(digests) and digests[len(matched)] in pool.page_of:
        matched.append(pool.page_of[digests[len(matched)]])
    pool.share_pages(matched)
    fresh = pool.take_pages(len(digests) - len(matched))
    pool.publish_pages(digests[len(matched) :], fresh)
    pool.release_pages(matched + fresh)
    return len(matched)


@pytest.mark.parametrize("checkpoint_blocks", [0, 97])
def test_one_off_prompts_do_not_flush_useful_ones(checkpoint_blocks):
    prompts = [*documents(1000, 1), *scan(1000, 0, 1)]
    assert gain_over_lru(prompts, 500_000, checkpoint_blocks) > 4


@pytest.mark.parametrize("tokens", [125_000, 500_000, 2_000_000])
def test_it_is_no_worse_than_lru_where_what_has_repeated_never_comes_again(tokens):
    assert gain_over_lru(pairs(600, 0, 1), tokens) > -0.5


def test_it_returns_to_lru_when_the_traffic_changes():
    recurrence, handicaps = Recurrence(), []
    for phase in ([*documents(500, 1), *scan(500, 0, 1)], pairs(500, 1, 2)):
        for prompt in sorted(phase):
            keys = np.frombuffer(prompt.keys, KEY)
            recurrence.observe(len(keys), keys.item, [8000])
        handicaps.append(recurrence.handicap)
    assert handicaps == [MOST_HANDICAP, 0]


def test_the_engine_and_the_shadow_cache_evict_alike():
    pool, shadow = Pool(8000, 0, Meter()), ShadowCache(CacheLayout("", 64, 8000))
    real = predicted = 0
    for prompt in sorted([*documents(600, 1), *scan(600, 0, 1)]):
        real += serve(pool, [key.tobytes() for key in np.frombuffer(prompt.keys, KEY)])
        predicted += shadow.serve(prompt.keys, prompt.tokens).tokens / 64
    assert real == pytest.approx(predicted, rel=0.03)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.text("ab", max_size=10), st.integers(0, MOST_HANDICAP)), max_size=31))
def test_no_block_outlives_its_parent_however_the_handicap_changes(prompts):
    pool = Pool(16, 0, Meter())
    for prompt, pool._recurrence.handicap in prompts:
        serve(pool, [prompt[: end + 1].encode() for end in range(len(prompt))])
        assert all(len(block) == 1 or block[:-1] in pool.page_of for block in pool.page_of)
