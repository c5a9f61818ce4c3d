"""A short fault run. `python -m benchmarks.faults` is the long one."""

import pytest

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
