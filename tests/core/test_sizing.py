from itertools import groupby

import pytest

from breakeven_core.protocol import CacheLayout, TierState
from breakeven_core.restoring import pooled_layout
from breakeven_core.settings import size_bytes
from breakeven_core.shadow_fleet import ShadowFleet
from breakeven_core.sizing import SizeAdvisor
from tests.support.scripted_engine import COST
from tests.support.traffic import sessions

LAYOUT = CacheLayout("", 64, 2048, block_bytes=8 << 20)


def model(advisor, host_size=None, layout=LAYOUT):
    """Two engines. Gives their shadow."""
    tiers = [TierState("host", size_bytes(host_size) // layout.block_bytes)] if host_size else []
    advisor.model(layout, 2, tiers, pooled_layout(layout, 2, tiers, COST))
    shadow = ShadowFleet(layout, 2)
    shadow.resize(layout.capacity_blocks, 2, tiers)
    return shadow


def serve(advisor, shadow, seconds, reuse=1.0):
    """The advice after each request, and the hit rate."""
    advised, hits, tokens = [], 0, 0
    for now, request in sessions(3, seconds, lambda _: 4, lambda _: reuse):
        hit = shadow.serve(request, now, COST).tokens
        advisor.serve(request, hit)
        advised.append(advisor.advice)
        hits, tokens = hits + hit, tokens + request.prompt_tokens
    return advised, hits / tokens


def kinds(advised):
    return [advice for advice, _ in groupby(advised)]


@pytest.fixture(scope="module")
def steady():
    advisor = SizeAdvisor()
    return serve(advisor, model(advisor), 1500)


def test_the_advised_size_gives_the_promised_hit_rate(steady):
    (*_, advice), before = steady
    advisor = SizeAdvisor()
    _, after = serve(advisor, model(advisor, advice.host_cache_size), 600)
    assert after > before + 0.15
    assert (advice.current_hit_rate, advice.hit_rate) == pytest.approx((before, after), abs=0.04)
    assert advice.message == (
        f"{advice.host_cache_size} of host cache would raise hits "
        f"from {advice.current_hit_rate:.0%} to {advice.hit_rate:.0%}"
    )


def test_steady_traffic_settles_on_one_advice(steady):
    assert kinds(steady[0][len(steady[0]) // 2 :]) == [steady[0][-1]]


@pytest.mark.parametrize(("host_size", "reuse"), [(None, 0), ("256Gi", 1)])
def test_there_is_no_advice_where_more_would_not_help(host_size, reuse):
    advisor = SizeAdvisor()
    assert kinds(serve(advisor, model(advisor, host_size), 200, reuse)[0]) == [None]


def test_stored_advice_outlives_a_restart_but_not_its_being_followed(steady):
    advisor = SizeAdvisor(advice := steady[0][-1])
    assert kinds(serve(advisor, model(advisor), 30)[0]) == [advice]
    for followed in (advisor, SizeAdvisor(advice)):
        model(followed, advice.host_cache_size)
        assert followed.advice is None


def test_an_engine_with_no_host_tier_to_set_gets_no_advice():
    advisor = SizeAdvisor()
    vllm = CacheLayout("", 64, 2048, block_bytes=8 << 20, plain_lru=True)
    assert kinds(serve(advisor, model(advisor, layout=vllm), 100)[0]) == [None]
