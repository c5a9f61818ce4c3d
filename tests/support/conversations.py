"""Requests to all of vLLM's text APIs that share prefixes, overflow a small cache and come back."""

import json
import random

_WORDS = "river stone cloud market engine paper window garden signal winter".split()  # noqa: SIM905
_SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
_ARGUMENTS = {"city": "Oslo"}


def requests(words):
    """Yields (path, body without its model). A passage has `words` words."""
    draw = random.Random(0)

    def passage():
        return " ".join(draw.choices(_WORDS, k=words))

    system, first = passage() + " " + passage(), passage()
    for turns in (_chat, _anthropic, _responses):
        for stream, (path, body) in enumerate(turns(system, passage)):
            yield path, {**body, "temperature": 0, "stream": stream % 2 == 1}
    for text in (first, first, *(passage() * 3 for _ in range(6)), first, system + first):
        body = {"prompt": text + passage(), "max_tokens": 40, "ignore_eos": True}
        yield "/v1/completions", {**body, "temperature": 0, "stream": draw.random() < 0.5}


def _chat(system, passage):
    # Not in vLLM's order, and with no description.
    tools = [{"function": {"parameters": _SCHEMA, "name": "weather"}, "type": "function"}]
    function = {"name": "weather", "arguments": json.dumps(_ARGUMENTS)}
    call = {"id": "call_1", "type": "function", "function": function}
    messages = [{"role": "system", "content": system}]
    for _ in range(3):
        messages = [*messages, {"role": "user", "content": passage()}]
        yield "/v1/chat/completions", {"messages": messages, "tools": tools, "max_tokens": 4}
        result = {"role": "tool", "tool_call_id": "call_1", "content": passage()}
        messages = [*messages, {"role": "assistant", "content": "", "tool_calls": [call]}, result]


def _anthropic(system, passage):
    tools = [{"name": "weather", "description": "Today's.", "input_schema": _SCHEMA}]
    call = {"type": "tool_use", "id": "call_1", "name": "weather", "input": _ARGUMENTS}
    messages = [{"role": "user", "content": passage()}]
    for _ in range(3):
        body = {"system": [{"type": "text", "text": system}], "messages": messages}
        yield "/v1/messages", {**body, "tools": tools, "max_tokens": 4}
        result = {"type": "tool_result", "tool_use_id": "call_1", "content": passage()}
        messages = [
            *messages,
            {"role": "assistant", "content": [{"type": "text", "text": "I will look."}, call]},
            {"role": "user", "content": [result, {"type": "text", "text": passage()}]},
        ]


def _responses(system, passage):
    tools = [{"type": "function", "name": "weather", "parameters": _SCHEMA}]
    call = {"call_id": "call_1", "name": "weather", "arguments": json.dumps(_ARGUMENTS)}
    items = [{"role": "user", "content": [{"type": "input_text", "text": passage()}]}]
    for _ in range(3):
        body = {"instructions": system, "input": items, "tools": tools}
        yield "/v1/responses", {**body, "max_output_tokens": 4}
        result = {"type": "function_call_output", "call_id": "call_1", "output": passage()}
        items = [*items, {"type": "function_call", **call}, result]
