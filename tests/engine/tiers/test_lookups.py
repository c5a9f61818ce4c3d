"""Which lookups a request waits for, on a clock that only the store moves."""

import pytest

from breakeven_core.protocol import TierState
from breakeven_engine.tiers import calls, lookups
from breakeven_engine.tiers.store import Addresses
from breakeven_engine.tiers.tier import Want
from tests.engine.tiers.memory_store import threads_inline


class TimedStore:
    now = delay = 0.0

    def count(self, addresses):
        self.now += self.delay
        return len(list(addresses))

    def first(self, _):
        return None


@pytest.mark.parametrize(
    ("delay", "prefill_seconds", "waited_for"), [(0.1, 0.5, 3), (2, 0.5, 1), (0.1, 5, 6)]
)
def test_a_slow_store_is_waited_for_only_where_that_can_pay_and_again_once_it_is_fast(
    monkeypatch, delay, prefill_seconds, waited_for
):
    store = TimedStore()
    for module in (calls, lookups):
        monkeypatch.setattr(module, "perf_counter", lambda: store.now)
    with threads_inline():
        asker = lookups.Lookups(store, Addresses(""), TierState("shared", 0), hybrid=False)

    def found():
        return asker.find(Want([bytes(32)], 0, 0), prefill_seconds).result().end

    store.delay = delay
    assert [found() for _ in range(6)] == [1] * waited_for + [0] * (6 - waited_for)
    store.delay = 0
    assert [found() for _ in range(2)][-1] == 1
