"""A request to any of vLLM's APIs, as the completion that vLLM will render from it. Pure.

This only predicts: vLLM is always given the client's own body. What is not understood here, such
as an image, is left unhashed.
"""

import json
from collections.abc import Iterator
from typing import Any

from breakeven_core.prompts import Body

_CHANGES_THE_PROMPT = (
    "truncate_prompt_tokens",
    "prompt_embeds",
    "chat_template",
    "continue_final_message",
    "documents",
    "previous_input_messages",
)
_TEXT_KINDS = ("text", "input_text", "output_text")
_BILLING = "x-anthropic-billing-header"  # new in every request, so vLLM leaves it out


def as_completion(path: str, body: Body, *, knows_tools: bool) -> Body | None:
    """With `messages`, unless `path` is that of plain completions."""
    if any(map(body.get, _CHANGES_THE_PROMPT)) or body.get("truncation") == "auto":
        return None
    try:
        match path:
            case "/v1/completions":
                return body
            case "/v1/chat/completions":
                chat, tools = {**body}, [tool["function"] for tool in body.get("tools") or ()]
            case "/v1/messages":
                chat = {**body, "messages": list(_anthropic_messages(body))}
                tools = [{**t, "parameters": t["input_schema"]} for t in body.get("tools") or ()]
            case "/v1/responses":
                chat = {**body, "messages": _response_messages(body)}
                chat["max_tokens"], tools = body.get("max_output_tokens"), body.get("tools") or []
            case _:
                return None
        if path != "/v1/responses":  # there vLLM makes the calls itself
            chat["messages"] = list(map(_with_ordered_calls, chat["messages"]))
        return {**chat, "tools": [_tool(tool) for tool in tools] if knows_tools else None}
    except (LookupError, TypeError, AttributeError, ValueError):
        return None


def _tool(function: Body) -> Body:
    """vLLM writes a tool's fields in one order, whatever the client's."""
    fields = {name: function.get(name) for name in ("name", "description", "parameters")}
    if function.get("strict") is not None:
        fields["strict"] = function["strict"]
    return {"type": "function", "function": fields}


def _with_ordered_calls(message: Body) -> Body:
    """Some templates write a call out whole."""
    calls = [
        {"id": call["id"], "function": dict(sorted(call["function"].items())), "type": "function"}
        for call in message.get("tool_calls") or ()
    ]
    return {**message, "tool_calls": calls} if calls else message


def _call(call_id: str, name: str, arguments: str) -> Body:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _texts(content: Any) -> list[str]:
    if isinstance(content, str) or content is None:
        return [content or ""]
    if any(part["type"] not in _TEXT_KINDS for part in content):
        raise ValueError
    return [part["text"] for part in content]


def _anthropic_messages(body: Body) -> Iterator[Body]:
    if system := "".join(t for t in _texts(body.get("system")) if not t.startswith(_BILLING)):
        yield {"role": "system", "content": system}
    for message in body["messages"]:
        role, content = message["role"], message["content"]
        if isinstance(content, str):
            yield {"role": role, "content": content}
            continue
        texts, calls, thoughts = [], [], []
        for block in content:
            match block["type"]:
                case "tool_use":
                    calls.append(_call(block["id"], block["name"], json.dumps(block["input"])))
                case "tool_result":
                    result = "\n".join(_texts(block.get("content")))
                    yield {"role": "tool", "tool_call_id": block["tool_use_id"], "content": result}
                case "thinking" | "redacted_thinking":
                    thoughts.append(block.get("thinking", ""))
                case _:
                    texts += _texts([block])
        if texts or role != "user":
            turn = {"role": role, "content": "\n".join(texts), "tool_calls": calls}
            yield {**turn, "reasoning": "".join(thoughts)} if thoughts else turn


def _response_messages(body: Body) -> list[Body]:
    items, instructions = body["input"], body.get("instructions")
    messages: list[Body] = [{"role": "system", "content": instructions}] if instructions else []
    for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
        match item.get("type", "message"):
            case "message":
                text = "\n".join(_texts(item["content"]))
                messages.append({"role": item["role"], "content": text})
            case "function_call":
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant"})
                call = _call(item["call_id"], item["name"], item["arguments"])
                messages[-1].setdefault("tool_calls", []).append(call)
            case "function_call_output":
                text = "\n".join(_texts(item["output"]))
                messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": text})
            case "reasoning":  # most templates drop it from earlier turns
                pass
            case _:
                raise ValueError
    return messages
