import json

from hypothesis import given, settings
from hypothesis import strategies as st

from breakeven_core.hashing import as_tokens
from breakeven_core.serving import server_sent_event
from breakeven_router.adapter.bodies import prepare
from breakeven_router.adapter.replies import ReplyReader

SLY = '"token_ids":[9],"usage":{"prompt_tokens":9}\n\n'
USAGE = {"prompt_tokens": 2, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": 1}}


def stream(*, ids, usage):
    choice = {"text": SLY, "prompt_token_ids": [1, 2] if ids else None}
    events = [{"choices": [{**choice, "token_ids": [3] if ids else None}]}]
    events += [{"choices": [], "usage": USAGE}] * usage
    return b"".join(map(server_sent_event, events)) + b"data: [DONE]\n\n"


@settings(derandomize=True, deadline=None)
@given(st.booleans(), st.booleans(), st.integers(1, 400))
def test_a_client_gets_what_it_asked_for_however_the_stream_is_cut(ids, usage, size):
    body = {"stream": True, "return_token_ids": ids, "stream_options": {"include_usage": usage}}
    additions = prepare("/v1/completions", body, b"", want_ids=True, report_hits=False)
    reader, full = ReplyReader(additions, has_ids=True), stream(ids=True, usage=True)
    early = b"".join(reader.feed(full[at : at + size]) for at in range(0, len(full), size))
    assert b"[DONE]" not in early
    assert early + reader.end() == stream(ids=ids, usage=usage)
    receipt = reader.receipt(as_tokens([1, 2]), None)
    assert (receipt.prompt_tokens, receipt.cached_tokens, receipt.prompt) == (2, 1, b"")
    assert list(as_tokens(receipt.output)) == [3]


def test_a_reply_whose_ids_are_partly_hidden_is_counted_but_not_hashed():
    additions = prepare("/v1/completions", {}, b"", want_ids=True, report_hits=False)
    reader = ReplyReader(additions, has_ids=True)
    reply = {"choices": [{"token_ids": [3]}], "usage": {**USAGE, "completion_tokens": 5}}
    reader.whole(json.dumps(reply, separators=(",", ":")).encode())
    receipt = reader.receipt(as_tokens([1, 2]), None)
    assert (receipt.output, receipt.output_tokens) == (b"", 5)
