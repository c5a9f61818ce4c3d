"""The tiers' flags, on `breakeven engine` as a process."""

import json

import pytest

from breakeven_core.settings import SHARED_CACHE_PASSWORD_VARIABLE
from tests.engine.driver import tokens
from tests.engine.test_server import engine
from tests.support.kubernetes.processes import eventually
from tests.support.valkey import valkey

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client on /v1/completions


def complete(served):
    reply = served.openai.completions.create(
        model="m", prompt=tokens(1000), max_tokens=8, temperature=0, logprobs=0
    )
    scores = pytest.approx(reply.choices[0].logprobs.token_logprobs, abs=1e-3)
    return reply.usage.prompt_tokens_details.cached_tokens, reply.choices[0].text, scores


def test_sigterm_finishes_the_writes_and_a_restart_hits_from_disk_or_store(
    tiny, tmp_path, monkeypatch
):
    monkeypatch.setenv(SHARED_CACHE_PASSWORD_VARIABLE, "secret\n")
    model, system = tiny("nemotron_h"), "Be brief, and never guess. " * 4
    (tmp_path / "pins.json").write_text(json.dumps([system]))
    with valkey(tmp_path, password="secret") as server:
        flags = {
            "disk": f"--disk-cache-path={tmp_path / 'cache'}",
            "shared": f"--shared-cache-url={server.url}",
        }
        with engine(model, "--dtype=float32", *flags.values()) as first:
            _, text, scores = complete(first)
            first.process.terminate()
            assert first.process.wait(60) == 0
        for tier, flag in flags.items():
            pins = f"--pinned-prefixes={tmp_path / 'pins.json'}"
            with engine(model, "--dtype=float32", flag, pins) as later:
                hit, later_text, later_scores = complete(later)
                assert (hit, later_text, later_scores.expected) == (992, text, scores)
                messages = [
                    {"role": "system", "content": system},
                    {"role": "user", "content": "Hello"},
                ]
                chat = later.openai.chat.completions.create(
                    model="m", messages=messages, max_tokens=1
                )
                assert chat.usage.prompt_tokens_details.cached_tokens == 112
                line = f'breakeven_engine_tier_hit_tokens_total{{tier="{tier}"}} 992.0'
                eventually(lambda: line in later.http.get("/metrics").text)  # noqa: B023
