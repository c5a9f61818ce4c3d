"""How each family of models writes its reasoning and its tool calls, and how to read a call."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from breakeven_engine.server.schemas import Schema, alternatives, properties, types_of


class Call(NamedTuple):
    name: str
    arguments: str
    """A JSON object."""


@dataclass(frozen=True, slots=True)
class Dialect:
    form: Literal["object", "list", "named", "xml"]
    """What stands between the marks: {name, arguments}, a list of those, NAME[ARGS]{…}, or tags."""
    opener: str = ""
    """Without one, a call is a reply that is nothing but its object."""
    closer: str = ""
    arguments_key: str = "arguments"
    thinking: tuple[str, str] | None = None
    """The marks around reasoning."""


ARGUMENTS_MARK = "[ARGS]"
CALL_ID_MARK = "[CALL_ID]"

_TAGGED = Dialect("object", "<tool_call>", "</tool_call>")
# The first whose sign is in the chat template.
_BY_SIGN = {
    "<function=": replace(_TAGGED, form="xml"),  # Qwen3.5, Qwen3-Coder, Nemotron 3
    "<tool_call>": _TAGGED,  # Qwen2.5, Qwen3, Granite 4
    "<TOOLCALL>": Dialect("list", "<TOOLCALL>", "</TOOLCALL>"),  # Nemotron Nano 2
    "<|tool_call|>": Dialect("list", "<|tool_call|>"),  # Granite 4 previews
    ARGUMENTS_MARK: Dialect("named", "[TOOL_CALLS]"),  # Mistral Small 3.2 and later
    "[TOOL_CALLS]": Dialect("list", "[TOOL_CALLS]"),  # earlier Mistrals
    '"parameters": ': Dialect("object", arguments_key="parameters"),  # Llama 3.1 to 3.3
}
_THINKING = ("<think>", "</think>"), ("[THINK]", "[/THINK]")


def dialect_of(template: str, knows_tools: bool) -> Dialect:
    """The prompt teaches the tagged form to a model whose template knows no tools."""
    found = next((each for sign, each in _BY_SIGN.items() if sign in template), Dialect("object"))
    thinking = next((marks for marks in _THINKING if marks[0] in template), None)
    return replace(found if knows_tools else _TAGGED, thinking=thinking)


def read_calls(dialect: Dialect, text: str, tools: Mapping[str, Schema]) -> tuple[list[Call], str]:
    """The calls in the text after an opener, and what follows them. None if one is malformed."""
    try:
        if dialect.form == "xml":
            return [_xml_call(text, tools)], ""
        calls, rest = (_named_calls if dialect.form == "named" else _json_calls)(text, dialect)
    except (ValueError, RecursionError):
        return [], text
    unmarked_json = not dialect.opener and (rest or any(call.name not in tools for call in calls))
    return ([], text) if unmarked_json else (calls, rest)


_JSON = json.JSONDecoder(strict=False)  # models do write raw newlines into strings
_GAP = re.compile(r"[\s;]*")
_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*)", re.DOTALL)
# Templates write values with Python's `str`, so models do too.
_PYTHON_WORDS = {"True": True, "False": False, "None": None}


def _json_calls(text: str, dialect: Dialect) -> tuple[list[Call], str]:
    calls, place = [], _after_gap(text, 0)
    while text.startswith(("{", "["), place):
        value, place = _JSON.raw_decode(text, place)
        for each in value if isinstance(value, list) else [value]:
            if not isinstance(each, dict):
                raise ValueError
            calls.append(_call(each.get("name"), each.get("arguments", each.get("parameters"))))
        place = _after_gap(text, place)
    return calls, text[place:]


def _named_calls(text: str, dialect: Dialect) -> tuple[list[Call], str]:
    calls, place = [], 0
    while True:
        mark = text.index(ARGUMENTS_MARK, place)
        name = text[place:mark].partition(CALL_ID_MARK)[0].strip()
        arguments, place = _JSON.raw_decode(text, _after_gap(text, mark + len(ARGUMENTS_MARK)))
        calls.append(_call(name, arguments))
        place = _after_gap(text, place)
        if not text.startswith(dialect.opener, place):
            return calls, text[place:]
        place += len(dialect.opener)


def _xml_call(text: str, tools: Mapping[str, Schema]) -> Call:
    function = _FUNCTION.fullmatch(text)
    if not function:
        raise ValueError
    name, arguments = function[1].strip(), {}
    *pieces, rest = function[2].split("</parameter>")
    parameters = list(filter(None, map(_PARAMETER.fullmatch, pieces)))
    if rest.strip() or len(parameters) < len(pieces):
        raise ValueError
    root = tools.get(name, {})
    for parameter in parameters:
        key = parameter[1].strip()
        options = alternatives(properties(root).get(key, {}), root) or [{}]
        arguments[key] = _typed(parameter[2].removesuffix("\n"), options)
    return _call(name, arguments)


def _typed(text: str, options: list[Schema]) -> Any:
    """Tags quote nothing, so only the schema tells the string 7 from the number."""
    try:
        word = text.strip()
        value = _PYTHON_WORDS[word] if word in _PYTHON_WORDS else json.loads(text)
    except ValueError:
        return text
    if isinstance(value, str):
        return text
    types = {option.get("type") or None for option in options}
    return value if None in types or types & types_of([value]) else text


def _call(name: object, arguments: object) -> Call:
    if isinstance(arguments, str):
        arguments = _JSON.decode(arguments)
    if not (name and isinstance(name, str) and isinstance(arguments or {}, dict)):
        raise ValueError
    call = Call(name, json.dumps(arguments or {}, ensure_ascii=False, allow_nan=False))
    "".join(call).encode()  # half a surrogate pair could not be sent
    return call


def _after_gap(text: str, place: int) -> int:
    gap = _GAP.match(text, place)
    return gap.end() if gap else place
