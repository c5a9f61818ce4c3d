"""A short fault run. `python -m benchmarks.faults` is the long one."""

import pytest

from tests.support.faults.answers import Answer, Choice, difference
from tests.support.faults.run import FaultRun
from tests.support.models import tiny_model


@pytest.mark.parametrize(
    ("family", "faults"),
    [
        ("llama", ("freeze worker", "kill router", "kill loop")),
        ("nemotron_h", ("kill engine", "kill worker", "kill loop")),
    ],
)
async def test_under_faults_every_answer_is_right_or_a_clear_error(family, faults, tmp_path):
    model = tiny_model(family, tmp_path / "model")
    figures = await FaultRun(model, tmp_path, seed=1).run(faults)
    assert (figures.wrong, figures.outcomes["hung"], figures.leaks) == ([], 0, [])
    assert figures.outcomes["right"] > figures.outcomes["error"]
    assert figures.tokens["cached_tokens"]


@pytest.mark.parametrize(
    ("tokens", "text", "is_right"),
    [
        ([([1], -1.0), ([2], -2.0)], "ab", True),
        ([([1], -1.0), ([3], -2.0), ([4], -9.0)], "acd", True),  # a tie at the second token
        ([([1], -1.0), ([3], -2.1)], "ac", False),
        ([([1], -1.01), ([2], -2.0)], "ab", False),
        ([([1], -1.0)], "a", False),
        ([([1], -1.0), ([2], -2.0)], "ba", False),
    ],
)
def test_the_run_tells_a_wrong_answer_from_a_tie(tokens, text, is_right):
    def answer(*choice):
        return Answer([Choice(*choice, "length")], {"prompt_tokens": 9}, complete=True)

    cold = answer("ab", [([1], -1.0), ([2], -2.0)])
    assert (difference(answer(text, tokens), cold, {}) is None) == is_right
