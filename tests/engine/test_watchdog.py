import pytest

from breakeven_core.cost import CostModel
from breakeven_engine.server.watchdog import Watchdog, longest_step


def seconds_until_hung(*, runnable, cpu_share, step_seconds):
    watchdog = Watchdog()
    for second in range(1, 100_000):
        watchdog.tick(runnable=runnable, cpu_seconds=second * cpu_share, longest_step=step_seconds)
        if watchdog.hung:
            return second


@pytest.mark.parametrize("step_seconds", [0.01, 600])
def test_a_silent_worker_that_does_nothing_hangs_soon(step_seconds):
    assert seconds_until_hung(runnable=False, cpu_share=0.001, step_seconds=step_seconds) == 16


@pytest.mark.parametrize(("runnable", "cpu_share"), [(True, 0), (False, 1)])
def test_a_long_step_is_no_hang_even_when_starved_of_cpu(runnable, cpu_share):
    assert seconds_until_hung(runnable=runnable, cpu_share=cpu_share, step_seconds=600) > 20 * 600


def test_a_worker_that_spins_for_ever_hangs_after_a_minute():
    assert seconds_until_hung(runnable=True, cpu_share=1, step_seconds=0.01) == 61


def test_a_worker_that_reports_again_is_well():
    watchdog = Watchdog()
    while not watchdog.hung:
        watchdog.tick(runnable=False, cpu_seconds=0, longest_step=0)
    watchdog.heard()
    watchdog.tick(runnable=False, cpu_seconds=0, longest_step=0)
    assert not watchdog.hung


def test_the_longest_step_covers_the_last_chunk_of_the_longest_prompt():
    cost = CostModel(0.1, 0.02, 1e-5, 0.01, 1e-5)
    assert longest_step(cost, 1024, [100, 100_000]) > cost.prefill(100_000 - 1024, 100_000)
    assert longest_step(cost, 1024, []) == cost.step
