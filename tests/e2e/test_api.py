"""Agents, structured output and hostile requests, through a router and straight at its engine."""

import contextlib
import json
import re
import socket
from typing import Literal

import httpx
import openai
import pydantic
import pytest

from benchmarks import tau_bench
from tests.e2e.test_router_with_engines import launch, url_of
from tests.support.models import tiny_model
from tests.support.up import until

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = {"model": "m", "messages": [{"role": "user", "content": "Hello."}]}


class Forecast(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]
    days: int = pydantic.Field(ge=1, le=7)
    rain: bool


class Endpoint:
    def __init__(self, url, key):
        self.http = httpx.Client(
            base_url=url, headers={"Authorization": f"Bearer {key}"}, timeout=300
        )
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)
        self.chat = self.client.chat.completions


@pytest.fixture(scope="module")
def endpoints(tmp_path_factory):
    folder = tiny_model("qwen3", tmp_path_factory.mktemp("model"))
    # It knows no tools, and its switch shows in the length of the prompt.
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "<|im_start|>assistant\n<think>{{ '</think>' if not enable_thinking }}"
    )
    (folder / "generation_config.json").write_text('{"top_k": 1, "eos_token_id": 257}')
    with contextlib.ExitStack() as stack:
        name = "--served-model-name=m"
        engine = launch(stack, "engine", folder, name, "--threads=1", "--kv-cache-tokens=32768")
        direct = Endpoint(url := url_of(engine), "internal")
        router = launch(stack, "router", folder, name, f"--engine={url}", "--no-log-requests")
        routed = Endpoint(url_of(router), "client")
        until(lambda: routed.http.get("/readyz").is_success)
        yield {"engine": direct, "router": routed}


@pytest.fixture(params=["engine", "router"])
def api(request, endpoints):
    return endpoints[request.param]


def test_an_agents_conversation_replays_with_its_calls_and_each_turn_hits_the_one_before(api):
    def call(number, name, **arguments):
        function = {"name": name, "arguments": json.dumps(arguments)}
        made = {"id": f"call_{number}", "type": "function", "function": function}
        yield {"role": "assistant", "content": None, "tool_calls": [made]}
        yield {"role": "tool", "tool_call_id": made["id"], "content": f'{{"ok": {number}}}' * 9}

    messages = [
        {"role": "system", "content": "You change ferry tickets. Always ask for the name first."},
        {"role": "user", "content": "Can I sail on Friday instead of Monday?"},
        {"role": "assistant", "content": "Of course. What is the name on the ticket?"},
        {"role": "user", "content": [{"type": "text", "text": "It is under ticket T-17."}]},
        *call(1, "find_ticket", ticket="T-17"),
        *call(2, "list_sailings", day="Friday", seats=2),
        {"role": "assistant", "content": "There is one at nine. Shall I book it?"},
        {"role": "user", "content": "Yes, please."},
        *call(3, "change_ticket", ticket="T-17", pay=True),
        {"role": "assistant", "content": "Done."},
    ]
    turns = tau_bench.replay(api.client, "m", messages, tau_bench.tools_of([messages]))
    asked = [[turn.asked_for] if turn.asked_for else [] for turn in turns]
    assert [turn.called for turn in turns] == asked and len(turns) == 6
    assert all(turn.hit for turn in turns)


def test_the_clients_parsers_get_their_models(api):
    assert api.chat.parse(**HELLO, response_format=Forecast).choices[0].message.parsed.days <= 7
    tools = [openai.pydantic_function_tool(Forecast)]
    forced = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    whole = api.chat.parse(**HELLO, **forced).choices[0]
    with api.chat.stream(**HELLO, **forced) as stream:
        streamed = stream.get_final_completion().choices[0]
    for choice in (whole, streamed):
        (call,) = choice.message.tool_calls
        assert choice.finish_reason == "tool_calls"
        assert (
            call.function.parsed_arguments == whole.message.tool_calls[0].function.parsed_arguments
        )
    closing = {"logit_bias": {str(ord("}")): 100}, "response_format": {"type": "json_object"}}
    assert api.chat.create(**HELLO, **closing).choices[0].message.content == "{}"


def test_n_replies_differ_end_apart_and_stream_as_they_come_whole(api):
    body = {**HELLO, "n": 4, "seed": 3, "max_tokens": 60, "stop": list("aeiou"), "logprobs": True}
    body["extra_body"] = {"top_k": 0}
    whole = api.chat.create(**body)
    texts = [choice.message.content for choice in whole.choices]
    assert len(set(texts)) == 4 and [choice.index for choice in whole.choices] == [0, 1, 2, 3]
    assert whole.usage.completion_tokens == sum(len(c.logprobs.content) for c in whole.choices)
    assert api.chat.create(**body | {"n": 1}).choices[0].message.content == texts[0]
    streamed, endings = [""] * 4, []
    for chunk in api.chat.create(**body, stream=True):
        (choice,) = chunk.choices
        streamed[choice.index] += choice.delta.content
        endings += [choice.index] * bool(choice.finish_reason)
    assert streamed == texts and sorted(endings) == [0, 1, 2, 3]


def test_the_models_sampling_defaults_hold_until_a_request_says_otherwise(api):
    def text(**fields):
        body = {"prompt": "a", "max_tokens": 30, "ignore_eos": True, **fields}
        return api.http.post(TEXT, json=body).json()["choices"][0]["text"]

    assert text() == text(temperature=0) != text(top_k=0)
    assert text(top_k=0, min_p=1) == text()
    assert text(logit_bias={"65": 100}, echo=True) == "a" + "A" * 30
    marked = "<|im_start|>a<|im_end|>"
    assert text(prompt=marked, echo=True, max_tokens=0) == marked
    both = {"65": 100, "66": 100}
    assert abs(text(logit_bias=both, frequency_penalty=2).count("A") - 15) <= 2


def test_template_arguments_reach_the_template_and_reasoning_is_kept_apart(api):
    body = {**HELLO, "max_tokens": 5, "logit_bias": {"65": 100}}
    plain = api.chat.create(**body)
    thinking = api.chat.create(
        **body, extra_body={"chat_template_kwargs": {"enable_thinking": True}}
    )
    assert thinking.usage.prompt_tokens == plain.usage.prompt_tokens - len("</think>")
    message = thinking.choices[0].message
    assert (message.reasoning_content, message.reasoning, message.content) == ("AAAAA",) * 2 + ("",)
    assert plain.choices[0].message.content == "AAAAA"


def test_tools_made_for_vllm_find_their_health_path(api):
    assert httpx.get(api.http.base_url.join("/health")).is_success


def schema(rules):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": rules}}}


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def called_with(arguments):
    calls = [{"function": {"name": "f", "arguments": arguments}}]
    return {"messages": [{"role": "assistant", "tool_calls": calls}]}


CHAIN = {f"d{n}": {"items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(9000)} | {"d9000": {}}
PRODUCT = [{"anyOf": [{"required": [f"{side}{n}"]} for side in "ab"]} for n in range(40)]
REFUSED = [
    ({"n": 129}, "n: .* 128"),
    ({"n": 128, "max_tokens": 8000, "top_logprobs": 20}, "limit of 1048576 logprobs"),
    ({"min_tokens": 5}, "min_tokens is not supported"),
    ({"echo": True}, "echo is not supported"),
    ({"web_search_options": {}}, "web_search_options is not supported"),
    ({"enable_thinking": False}, "enable_thinking is not supported"),
    ({"temprature": 0}, "did you mean temperature"),
    ({"reasoning_effort": "high"}, "reasoning_effort is not supported"),
    (
        {"chat_template_kwargs": {"chat_template": "{{ 9**9**9 }}"}},
        "chat_template is not supported",
    ),
    ({"chat_template_kwargs": {"a": "b" * 70_000}}, "at most 64 KiB"),
    ({"messages": [{"role": "bot", "content": "a"}]}, "role must be one of"),
    ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url.* not supp"),
    ({"messages": HELLO["messages"] * 20_001}, "1 to 20000 messages"),
    ({"messages": [{"role": "user", "content": "a" * 30_000_000}]}, "maximum context length"),
    ({"stop": [7] * 1_000_000}, "stop is over the limit of 64"),
    ({"logit_bias": dict.fromkeys(map(str, range(5000)), 1)}, "over the limit of 4096"),
    ({"logit_bias": {"272": 1}}, "beyond the vocabulary"),
    ({"logit_bias": {"-1": 1}}, "logit_bias.-1"),
    ({"metadata": nested(64)}, "limit of 64 levels"),
    ({"metadata": [0] * 1_300_000}, "1200000 commas"),
    ({"metadata": [[]] * 600_000}, "limit of 300000 opening brackets"),
    (dict.fromkeys(map(str, range(300))), "limit of 256 fields"),
    (called_with(json.dumps(nested(65))), "limit of 64 levels"),
    (called_with("[" + "[]," * 200_000 + "[]]"), "limit of 300000 brackets"),
    (schema({"enum": ["a" * 600_000]}), "limit of 512 KiB"),
    (schema({"type": "array", "uniqueItems": True}), "response_format.*uniqueItems"),
    (schema({"$ref": "#/$defs/d0", "$defs": CHAIN}), "response_format"),
    (schema({"type": "object", "allOf": PRODUCT}), "response_format"),
    (schema({"type": "string", "pattern": "("}), "response_format.*unclosed group"),
    (schema({"type": "integer", "minimum": 2, "maximum": 1}), "response_format"),
]


@pytest.mark.parametrize(("fields", "cause"), REFUSED, ids=[cause for _, cause in REFUSED])
def test_what_is_unsupported_or_past_a_limit_is_refused_by_name(api, fields, cause):
    reply = api.http.post(CHAT, json=HELLO | {"max_tokens": 1} | fields)
    assert reply.status_code in (400, 413)
    assert re.search(cause, reply.json()["error"]["message"])
    assert api.chat.create(**HELLO, max_tokens=1, user="u", metadata={"a": "b"}).usage


def test_a_body_over_the_limit_or_nested_without_end_is_refused(api):
    assert api.http.post(CHAT, content=b" " * (33 << 20)).status_code == 413
    reply = api.http.post(CHAT, content=b'{"a":' + b"[" * 200_000)
    assert "limit of 64 levels" in reply.json()["error"]["message"]


def test_a_full_queue_refuses_more_and_empties_when_its_clients_leave(endpoints):
    http = endpoints["engine"].http
    body = json.dumps({"prompt": "a", "n": 128, "max_tokens": 8000, "ignore_eos": True})
    head = f"POST {TEXT} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer internal\r\n"

    def gauge(name):
        return float(re.search(rf"\nbreakeven_engine_{name} (\S+)", http.get("/metrics").text)[1])

    with contextlib.ExitStack() as stack:
        for _ in range(64):
            client = stack.enter_context(
                socket.create_connection(("127.0.0.1", http.base_url.port))
            )
            client.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        until(lambda: gauge("open_requests") == 8192)
        for endpoint in (endpoints["engine"], endpoints["router"]):
            reply = endpoint.http.post(CHAT, json=HELLO)
            assert (reply.status_code, reply.json()["error"]["code"]) == (429, "queue_full")
            assert reply.headers["Retry-After"]
    until(lambda: not any(map(gauge, ("open_requests", "waiting_requests", "used_blocks"))))
