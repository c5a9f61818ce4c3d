"""The little that the server itself reads from a JSON schema. llguidance reads the rest."""

import json
import re
from collections.abc import Callable
from typing import Any

Schema = dict[str, Any]

_MOST_VISITS = 64  # references may form a loop
_DEFINITIONS = ("$defs", "definitions")
_WHOLE = "x-whole"
# Look-around, back-references and word boundaries.
_BEYOND_LLGUIDANCE = re.compile(r"\(\?<?[=!]|\\[1-9bB]")
_JSON_TYPES = {
    str: ("string",),
    bool: ("boolean",),
    int: ("integer", "number"),
    float: ("number", "integer"),
    list: ("array",),
    dict: ("object",),
    type(None): ("null",),
}


def properties(schema: Schema) -> dict[str, Any]:
    listed = schema.get("properties")
    return listed if isinstance(listed, dict) else {}


def opened(root: Schema) -> Schema:
    """A recursive model's schema is only a reference to its own definition."""
    target = _referred(root.get("$ref"), root)
    return {**target, **_without(root, "$ref")} if isinstance(target, dict) else root


def loosened(root: Schema) -> Schema:
    """Without what llguidance refuses even when it is told to be lenient."""

    def loosen(schema: Schema) -> Schema:
        pattern = schema.get("pattern")
        nulls = [key for key in ("properties", "required", "enum") if schema.get(key, 0) is None]
        beyond = isinstance(pattern, str) and _BEYOND_LLGUIDANCE.search(pattern)
        return _without(schema, *nulls, *(["pattern"] if beyond else []))

    return _rewritten(root, loosen)


def separable(root: Schema) -> tuple[Schema, Schema]:
    """The schema, and what a part of it must carry for its references to hold on their own."""

    def move(schema: Schema) -> Schema:
        match schema.get("$ref"):
            case str(path) if path == "#" or path.startswith("#/"):
                if path[2:].partition("/")[0] not in _DEFINITIONS:
                    return {**schema, "$ref": f"#/{_WHOLE}{path[1:]}"}
        return schema

    moved = _rewritten(root, move)
    carried = {name: moved[name] for name in _DEFINITIONS if name in moved}
    if moved != root:
        carried[_WHOLE] = _without(moved, *_DEFINITIONS)
    return moved | carried, carried


def alternatives(schema: object, root: Schema) -> list[Schema] | None:
    """With references followed and unions opened, so that each has at most one `type`.

    None if there are too many.
    """
    found: list[Schema] = []
    waiting = [schema]
    for _ in range(_MOST_VISITS):
        if not 0 < len(waiting) <= _MOST_VISITS:
            break
        each = waiting.pop()
        if not isinstance(each, dict):
            found.append({})
        elif (target := _referred(each.get("$ref"), root)) is not None:
            waiting.append(target)
        elif key := _union_key(each):
            shared = _without(each, key)
            parts = each[key][: _MOST_VISITS + 1]
            waiting += [shared | part if isinstance(part, dict) else shared for part in parts]
        elif isinstance(types := each.get("type") or _listed_types(each), list):
            waiting += [{**each, "type": str(kind)} for kind in types[:8]]
        elif not types:
            found.append({**each})
        elif (values := listed_values(each)) is None or str(types) in types_of(values):
            found.append({**each, "type": str(types)})
    return None if waiting else found


def listed_values(schema: Schema) -> list[object] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def types_of(values: list[object]) -> set[str]:
    """Every `type` that one of these fits."""
    return {name for kind in set(map(type, values)) for name in _JSON_TYPES[kind]}


def _union_key(schema: Schema) -> str | None:
    """An `allOf` of one is how older drafts put a description beside a reference."""
    for key in ("anyOf", "oneOf", "allOf"):
        if isinstance(parts := schema.get(key), list) and (key != "allOf" or len(parts) == 1):
            return key
    return None


def _listed_types(schema: Schema) -> list[str] | None:
    """To JSON Schema, every integer is a number too."""
    return sorted(types_of(listed_values(schema) or []) - {"integer"}) or None


def _referred(reference: object, root: Schema) -> object:
    if not isinstance(reference, str) or not reference.startswith("#/"):
        return None
    target: object = root
    for key in reference.split("/")[1:]:
        if isinstance(target, list):
            target = {str(index): each for index, each in enumerate(target[:_MOST_VISITS])}
        target = target.get(key) if isinstance(target, dict) else None
    return target


def _rewritten(root: Schema, change: Callable[[Schema], Schema]) -> Schema:
    rewritten: Schema = json.loads(json.dumps(root), object_hook=change)
    return rewritten


def _without(schema: Schema, *keys: str) -> Schema:
    return {key: value for key, value in schema.items() if key not in keys}
