import sys

import pytest

from breakeven_cli.local.engines import _vllm_error
from breakeven_cli.local.process import Process


@pytest.mark.parametrize(
    ("before", "cause"),
    [
        ("INFO: Loading", "vLLM failed: ValueError: my secret"),
        ("INFO:     Application startup complete.", "vLLM failed: ValueError"),
    ],
)
async def test_vllms_errors_are_quoted_only_until_they_could_hold_a_prompt(before, cause, caplog):
    program = f"print({before!r}); print('ValueError: my secret'); exit(1)"

    ended = await Process("m-0", "vLLM", 1, _vllm_error).run([sys.executable, "-c", program], {})

    assert ended == cause
    assert ("secret" in caplog.text) == ("secret" in cause)
