"""A chat request's messages, tools and template arguments, as chat templates expect them."""

import json
from itertools import takewhile
from typing import Any

import msgspec

from breakeven_core import bounded_json
from breakeven_core.errors import RequestError

Json = dict[str, Any]

MOST_MESSAGES = 20_000
MOST_TOOLS = 1024
# Some templates indent the tools, which can make them a hundred times as long.
MOST_TOOL_COMMAS = 100_000
MOST_ARGUMENT_BYTES = 64 << 10

_ROLES = ("system", "developer", "user", "assistant", "tool")
_TOOLS_LESSON = """\
You can call these functions:
{}

To call one, reply in this form:
<tool_call>
{{"name": NAME, "arguments": ARGUMENTS}}
</tool_call>"""


def template_messages(body: Json) -> list[Json]:
    """Content becomes one string, and tool arguments become objects."""
    messages = body.get("messages")
    if not isinstance(messages, list) or not 0 < len(messages) <= MOST_MESSAGES:
        raise RequestError(
            f"messages must be a list of 1 to {MOST_MESSAGES} messages", param="messages"
        )
    arguments = _Arguments()
    return [_shaped(each, f"messages[{n}]", arguments) for n, each in enumerate(messages)]


def template_tools(body: Json) -> list[Json] | None:
    tools = body.get("tools")
    if tools is None or tools == []:  # some templates announce tools for an empty list
        return None
    if not isinstance(tools, list) or len(tools) > MOST_TOOLS:
        raise RequestError(f"tools must be a list of at most {MOST_TOOLS} tools", param="tools")
    for index, tool in enumerate(tools):
        function = tool.get("function") if isinstance(tool, dict) else None
        if not (
            isinstance(function, dict)
            and isinstance(function.get("name"), str)
            and function["name"]
            and isinstance(function.get("parameters") or {}, dict)
        ):
            raise RequestError(
                f"tools[{index}] must be a function with a name, and a schema as its parameters; "
                "no other type of tool is supported",
                param=f"tools[{index}]",
            )
    if msgspec.json.encode(tools).count(b",") > MOST_TOOL_COMMAS:
        raise RequestError(f"tools are over the limit of {MOST_TOOL_COMMAS} commas", param="tools")
    return tools


def template_arguments(body: Json, template: str, reserved: frozenset[str]) -> Json:
    field = "chat_template_kwargs"
    given = {} if body.get(field) is None else body[field]
    if not isinstance(given, dict) or len(msgspec.json.encode(given)) > MOST_ARGUMENT_BYTES:
        raise RequestError(
            f"{field} must be an object of at most {MOST_ARGUMENT_BYTES >> 10} KiB", param=field
        )
    for name in given:
        if name in reserved or name.endswith("_token"):
            raise RequestError(f"{field}.{name[:50]} is not supported: leave it out", param=field)
    effort = body.get("reasoning_effort")
    if effort is None:
        return given
    if "reasoning_effort" in template and isinstance(effort, str) and len(effort) < 20:
        return {"reasoning_effort": effort, **given}
    if effort == "none" and "enable_thinking" in template:
        return {"enable_thinking": False, **given}
    raise RequestError(
        "reasoning_effort is not supported by this model's chat template: leave it out",
        param="reasoning_effort",
    )


def fit_to_template(messages: list[Json], template: str) -> None:
    """Templates drop a message of a role that they do not know, without a word."""
    short_ids = "[TOOL_CALLS]" in template  # Mistral's take only nine characters
    for index, message in enumerate(messages):
        role = message["role"]
        if role == "developer" and role not in template:
            message["role"] = "system"
        elif role not in _ROLES and (
            role == "function" or not any(f"{quote}{role}{quote}" in template for quote in "'\"")
        ):
            raise RequestError(
                f"messages[{index}].role must be one of: {', '.join(_ROLES)}",
                param=f"messages[{index}]",
            )
        if short_ids:
            calls = ((call, "id") for call in message.get("tool_calls", ()))
            for holder, key in [(message, "tool_call_id"), *calls]:
                if isinstance(holder.get(key), str):
                    holder[key] = holder[key][-9:].zfill(9)


def with_one_system_message(messages: list[Json]) -> list[Json]:
    """Clients often open with several, and some templates refuse the second."""
    texts = [each["content"] for each in takewhile(lambda m: m["role"] == "system", messages)]
    if len(texts) < 2:
        return messages
    return [{"role": "system", "content": "\n\n".join(texts)}, *messages[len(texts) :]]


def with_tools_as_text(messages: list[Json], tools: list[Json] | None) -> list[Json]:
    """For a template that knows no tools: they, the calls and the results become plain messages."""
    turns: list[tuple[str, list[str]]] = [("system", [])]
    for message in messages:
        role, texts = message["role"], [message["content"]]
        for call in message.get("tool_calls", ()):
            function = {key: call["function"].get(key) for key in ("name", "arguments")}
            texts.append(f"<tool_call>\n{_dumped(function)}\n</tool_call>")
        if role == "tool":
            role, texts = "user", [f"<tool_response>\n{texts[0]}\n</tool_response>"]
        if role != turns[-1][0]:
            turns.append((role, []))
        turns[-1][1].extend(filter(None, texts))
    if tools:
        listed = "\n".join(_dumped(tool["function"]) for tool in tools)
        turns[0][1].append(_TOOLS_LESSON.format(listed))
    elif not turns[0][1]:
        del turns[0]
    return [{"role": role, "content": "\n".join(texts)} for role, texts in turns]


class _Arguments:
    """Parses the calls' arguments, which are JSON inside the body's strings, under its limits."""

    def __init__(self) -> None:
        self._marks = 0

    def parsed(self, call: Json) -> Json:
        arguments = call["function"].get("arguments") or {}
        if isinstance(arguments, str):
            self._marks += sum(map(arguments.count, "[{,"))
            if self._marks > bounded_json.MOST_MARKS:
                raise RequestError(
                    f"the tool calls' arguments are over the limit of {bounded_json.MOST_MARKS} "
                    "brackets and commas",
                    param="messages",
                )
            arguments = msgspec.json.decode(arguments.strip() or "{}") or {}
            bounded_json.require_shallow(arguments, "an argument of a tool call")
        return {**call, "function": {**call["function"], "arguments": arguments}}


def _shaped(message: object, where: str, arguments: _Arguments) -> Json:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise RequestError(f"{where} must be an object with a role", param=where)
    for name in ("function_call", "audio"):
        if message.get(name):
            raise RequestError(f"{where}.{name} is not supported", param=where)
    content = message.get("refusal") if message.get("content") is None else message["content"]
    shaped = {**message, "content": _text_of(content, where)}
    if shaped.get("reasoning") and not shaped.get("reasoning_content"):
        shaped["reasoning_content"] = shaped["reasoning"]
    if calls := shaped.pop("tool_calls", None):
        try:
            shaped["tool_calls"] = [arguments.parsed(call) for call in calls]
        except (TypeError, KeyError, msgspec.DecodeError, AttributeError, RecursionError):
            raise RequestError(
                f"{where}.tool_calls must list functions whose arguments are JSON", param=where
            ) from None
    return shaped


def _text_of(content: object, where: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise RequestError(f"{where}.content must be a string or a list of text parts", param=where)
    texts = []
    for index, part in enumerate(content):
        text = part.get("text", part.get("refusal")) if isinstance(part, dict) else part
        if not isinstance(text, str):
            raise RequestError(
                f"{where}.content[{index}] must be a text part: "
                "image_url, input_audio and file parts are not supported",
                param=where,
            )
        texts.append(text)
    return "\n".join(texts)


def _dumped(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
