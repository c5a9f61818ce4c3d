"""The little that the server itself reads from a JSON schema. llguidance reads the rest."""

from typing import Any

Schema = dict[str, Any]

_MOST_VISITS = 64  # references may form a loop


def properties(schema: Schema) -> dict[str, Any]:
    listed = schema.get("properties")
    return listed if isinstance(listed, dict) else {}


def alternatives(schema: object, root: Schema) -> list[Schema]:
    """With references followed and unions opened, so that each has at most one `type`."""
    found: list[Schema] = []
    waiting = [schema]
    for _ in range(_MOST_VISITS):
        if not waiting:
            return found
        each = waiting.pop()
        if not isinstance(each, dict):
            found.append({})
        elif (target := _referred(each.get("$ref"), root)) is not None:
            waiting.append(target)
        elif isinstance(union := each.get("anyOf") or each.get("oneOf"), list):
            waiting += union[:_MOST_VISITS]
        elif isinstance(types := each.get("type") or _types_of_values(each), list):
            waiting += [{**each, "type": str(kind)} for kind in types[:8]]
        else:
            found.append({**each, "type": str(types)} if types else {**each})
    return [{}]


def listed_values(schema: Schema) -> list[object] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def _types_of_values(schema: Schema) -> str | None:
    values = listed_values(schema)
    return "string" if values and all(isinstance(value, str) for value in values) else None


def _referred(reference: object, root: Schema) -> object:
    if not isinstance(reference, str) or not reference.startswith("#/"):
        return None
    target: object = root
    for key in reference.split("/")[1:]:
        target = target.get(key) if isinstance(target, dict) else None
    return target
