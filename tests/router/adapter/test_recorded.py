"""The adapter and the router on replies and events that a real vLLM gave."""

import json
from functools import partial

import pytest

from breakeven_core.shadow import ShadowCache
from tests.router.conftest import until
from tests.support import conversations
from tests.support.replayed_vllm import WORDS, ReplayedVllm, recorded

_ORDER = "type block_hashes parent_block_hash token_ids block_size lora_id medium lora_name"


def as_sent(event):
    return event


def as_array(event):
    """As releases did before June 2026."""
    return [event[name] for name in _ORDER.split() if name in event]


def with_unknown_fields(event):
    return {"colour": {"of": [1]}, **event}


@pytest.mark.parametrize(
    ("name", "reshape"),
    [("dense", as_sent), ("dense", as_array), ("dense", with_unknown_fields), ("hybrid", as_sent)],
)
async def test_predicted_and_shadow_hits_are_those_that_vllm_reported(
    start_pod, start_router, tmp_path, name, reshape
):
    recording = recorded(name)
    (tmp_path / "config.json").write_text(json.dumps(recording["config"]))
    pod = await start_pod(server=partial(ReplayedVllm, recording, reshape), folder=tmp_path)
    router, layout = await start_router([pod]), (await pod.state()).layout
    assert (layout.block_size, layout.checkpoint_blocks) == {"dense": (32, 0), "hybrid": (128, 2)}[
        name
    ]
    index, shadow = router.replica(pod).index, ShadowCache(layout)
    predicted = shadowed = cached = prompts = 0
    for number, (path, body) in enumerate(conversations.requests(WORDS)):
        reply = await router.ask("POST", path, json={"model": "tiny", **body})
        assert reply.status == 200 and b'token_ids":[' not in reply.data
        if body["stream"] and "completions" in path:
            assert b'"usage"' not in reply.data and reply.data.endswith(b"[DONE]\n\n")
        await pod.counted("event_batches", pod.vllm.ranks[0].sequence)
        told = index._sequence
        await until(lambda: index._sequence > told + 1 and not index._promised)  # noqa: B023

        (served,) = (await router.traffic(after=number)).requests
        before, predicted = predicted, await router.metric("predicted_cached_tokens_total")
        assert predicted - before == served.cached_tokens
        shadowed += shadow.serve(served.keys, served.prompt_tokens).tokens
        cached, prompts = cached + served.cached_tokens, prompts + served.prompt_tokens
    assert cached > prompts / 5 and shadowed / prompts == pytest.approx(cached / prompts, abs=0.02)
    await pod.counted("retokenized_prompts", 0)
    await pod.counted("garbled_event_batches", 0)
