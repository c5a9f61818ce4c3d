import random

import msgspec
import pytest

from breakeven_core.cost import CostModel, StepShape, attention_pairs
from breakeven_core.cost_fit import CostFit

TRUE = CostModel(5e-3, 2e-5, 1e-9, 1e-5, 4e-8)


def mixed_step(rng):
    start, count = rng.choice([0, 2000, 30000]), rng.choice([0, 0, 64, 1000, 8000])
    batch = rng.choice([0, 1, 16, 200])
    pairs = attention_pairs(start, start + count)
    return StepShape(1, count, pairs, batch, batch * rng.choice([100, 4000]))


def test_noisy_steps_give_the_true_costs_and_long_decoding_does_not_erase_prefill():
    rng, fit = random.Random(0), CostFit()
    shapes = [mixed_step(rng) for _ in range(3000)] + [StepShape(1, 0, 0, 8, 8000)] * 20_000
    for shape in shapes:
        fit.add(shape, TRUE.seconds(shape) * rng.uniform(0.9, 1.1))
    fit.refit()
    assert msgspec.structs.astuple(fit.model) == pytest.approx(
        msgspec.structs.astuple(TRUE), rel=0.1
    )


def test_no_cost_is_negative_whatever_the_timings():
    rng, fit = random.Random(1), CostFit()
    for _ in range(200):
        fit.add(mixed_step(rng), rng.random())
        fit.refit()
        assert min(msgspec.structs.astuple(fit.model)) >= 0


def test_noisy_timings_never_make_prefill_free():
    fit = CostFit()
    for tokens, seconds in ((32, 0.3), (128, 0.2), (512, 0.1)):
        fit.add(StepShape(prefill_tokens=tokens, prefill_pairs=tokens**2 / 2), seconds)
    fit.refit()
    assert fit.model.prefill(0, 512) == pytest.approx(0.1)
