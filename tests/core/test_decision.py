import math
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from breakeven_core.decision import (
    Balance,
    Decision,
    Evidence,
    Restart,
    Taxes,
    break_even,
    decide,
    percent,
)
from breakeven_core.ledger import Work
from breakeven_core.resources import CachingSpec

SPEC = CachingSpec()
NOW = 100_000
ON, OFF = Decision(True, since=0), Decision(False, since=0)
seeded = settings(max_examples=300, derandomize=True, deadline=None)


def work(hits, share=0.5, requests=1000):
    """Requests of 1,000 tokens and one second each, of which `share` is prefill."""
    prefill = share * requests
    tokens = 1000 * requests
    return Work(
        requests,
        tokens,
        hits * tokens,
        prefill,
        requests - prefill,
        hits * prefill,
        prefill * share,
    )


def seen(window, tax=0.05, **changes):
    evidence = Evidence(window, {300: window}, 1, 3600, Taxes(tax, tax))
    return replace(evidence, **changes)


works = st.builds(work, st.floats(0, 1), st.floats(0.01, 1), st.integers(1, 100_000))
taxes = st.floats(0, 0.5)
evidences = st.builds(
    seen,
    works,
    taxes,
    flowing_seconds=st.floats(0, 1000),
    refilling=st.booleans(),
    restart=st.none() | st.builds(Restart, st.floats(1, 1000), works),
)
decisions = st.builds(Decision, st.booleans(), st.floats(NOW - 2000, NOW))
specs = st.builds(
    CachingSpec,
    objective=st.sampled_from(["Throughput", "TTFT"]),
    min_dwell=st.sampled_from(["0s", "10m"]),
)


def test_the_break_even_is_where_the_gain_equals_the_tax():
    assert break_even(0.028, 0.3) == pytest.approx(0.091, abs=0.0005)
    balance = Balance(work(break_even(0.028, 0.3), 0.3), "Throughput", 0.028)
    assert balance.net_seconds == pytest.approx(0, abs=1e-9)


def test_the_message_gives_the_numbers():
    decision = decide(seen(work(0.004, 0.3), 0.028), ON, NOW, SPEC)
    assert (decision.on, decision.since, decision.reason) == (False, NOW, "BelowBreakEven")
    assert decision.message == (
        "hit rate 0.40% is below the break-even of 9.1% (tax 2.8%, prefill 30% of the work)"
    )


def test_one_percent_of_hits_repays_a_small_tax():
    assert decide(seen(work(0.01), 0.003), ON, NOW, SPEC).reason == "AboveBreakEven"


def test_no_hits_at_all_is_below_any_tax():
    assert not decide(seen(work(0), 0), ON, NOW, SPEC).on


@pytest.mark.parametrize(
    ("tax", "message"),
    [
        (0, "hit rate 0.0%, so caching gains nothing (tax 0.0%, "),
        (0.00002, "hit rate 0.0% is below the break-even of 0.004% (tax 0.002%, "),
    ],
)
def test_with_next_to_no_tax_the_message_does_not_put_zero_below_zero(tax, message):
    assert decide(seen(work(0), tax), ON, NOW, SPEC).message.startswith(message)


def test_a_small_share_keeps_a_digit_and_zero_has_no_sign():
    shares = (0.091, 0.004, 0.0003, -0.00003, 0.000003, -1e-12)
    assert " ".join(map(percent, shares)) == "9.1% 0.40% 0.03% -0.003% 0.0003% 0.0%"


def test_an_unknown_tax_is_not_given_as_zero():
    decision = decide(seen(work(0.5), taxes=None), ON, NOW, SPEC)
    assert decision.message == "hit rate 50.0% (no tax is known until caching has run)"
    decision = decide(seen(work(0), taxes=None), ON, NOW, SPEC)
    assert decision.message == "hit rate 0.0% is below any tax"


def test_the_objectives_can_disagree():
    long_replies = seen(work(0.4, share=0.04), 0.15)
    for_throughput = decide(long_replies, ON, NOW, SPEC)
    assert not for_throughput.on
    assert "no hit rate would repay the tax" in for_throughput.message
    assert decide(long_replies, OFF, NOW, CachingSpec(objective="TTFT")).on


def test_it_stays_on_where_turning_off_would_make_ttft_much_worse():
    decision = decide(seen(work(0.9, share=0.04), 0.15), ON, NOW, SPEC)
    assert (decision.on, decision.reason) == (True, "ProtectsTTFT")
    assert "8.7× as long" in decision.message


def test_a_burst_of_hits_turns_it_on_before_the_window_shows_it():
    evidence = seen(work(0.02), spans={20: work(0.9, requests=20)})
    assert decide(evidence, OFF, NOW, SPEC).on


def test_it_stays_on_while_the_cache_is_warming_up():
    evidence = seen(work(0.05), spans={75: work(0.12, requests=250)})
    assert decide(evidence, ON, NOW, SPEC).reason == "RecentHits"
    assert not decide(evidence, OFF, NOW, SPEC).on


def test_one_lucky_request_does_not_turn_it_on():
    assert decide(seen(work(0.9, requests=1)), OFF, NOW, SPEC).reason == "NearBreakEven"


def test_sampling_noise_is_not_taken_for_hits():
    noisy = work(0.2)._replace(saved_variance=25**2)
    assert decide(seen(work(0.2)), OFF, NOW, SPEC).on
    assert not decide(seen(noisy), OFF, NOW, SPEC).on


def test_a_restart_is_made_only_when_the_day_repays_it():
    def after(history):
        return decide(seen(work(0), 0.3, restart=Restart(1600, history)), ON, NOW, SPEC)

    assert after(work(0, requests=5000)).reason == "RestartNotRepaid"
    assert after(work(0.9, requests=500_000).plus(work(0, requests=50_000))).on
    assert not after(work(0, requests=50_000)).on


@seeded
@given(evidences, decisions, specs)
def test_turning_off_takes_a_full_window_below_the_tax_and_the_dwell(evidence, last, spec):
    if last.on and not decide(evidence, last, NOW, spec).on:
        assert not Balance(evidence.window, spec.objective, evidence.taxes.throughput).pays
        assert evidence.window.requests >= 10
        assert evidence.flowing_seconds >= 300
        assert NOW - last.since >= (600 if spec.min_dwell == "10m" else 300)
        assert not evidence.refilling


@seeded
@given(evidences, decisions, specs)
def test_turning_on_takes_a_gain_above_the_tax(evidence, last, spec):
    if not last.on and decide(evidence, last, NOW, spec).on:
        assert Balance(evidence.window, spec.objective, evidence.taxes.throughput).pays


@seeded
@given(evidences, decisions, specs, st.floats(0, 10_000))
def test_the_evidence_for_a_flip_never_flips_it_back(evidence, last, spec, later):
    decision = decide(evidence, last, NOW, spec)
    assert decision.since == (last.since if decision.on == last.on else NOW)
    if decision.on != last.on:
        assert decide(evidence, decision, NOW + later, spec).on == decision.on


@seeded
@given(evidences, decisions, specs)
def test_idle_stale_or_missing_data_holds_the_mode(evidence, last, spec):
    for lack in ({"quiet_seconds": 301}, {"quiet_seconds": math.inf}, {"missing": True}):
        assert decide(replace(evidence, **lack), last, NOW, spec).on == last.on


@seeded
@given(st.floats(0, 1), st.floats(0, 1), st.floats(0.01, 1), taxes, decisions, specs)
def test_more_hits_never_turn_it_off(one, other, share, tax, last, spec):
    fewer, more = (
        decide(seen(work(hits, share), tax), last, NOW, spec).on for hits in sorted((one, other))
    )
    assert fewer <= more
