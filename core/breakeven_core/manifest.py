"""Reading `ServedModel`s from the YAML that users also give to kubectl."""

import difflib
import typing
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from breakeven_core.errors import ConfigError
from breakeven_core.resources import GROUP, Duration, ServedModel

MAX_BYTES = 1 << 20
MAX_VALUES = 100_000
_MAX_PROBLEMS = 5
_DURATION_PATTERN = typing.get_args(Duration)[1].pattern


def read_models(path: Path) -> list[ServedModel]:
    """Documents of other kinds, such as Secrets, are for the cluster and are passed over."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path} is over {MAX_BYTES >> 20} MiB, which is too big for a manifest")
    try:
        models = [_validated(path, *document) for document in _documents(path, data)]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = "; indent with spaces" * ("\\t" in str(error.problem))
        hint += "; replace the file's non-breaking spaces" * ("\xa0".encode() in data)
        raise ConfigError(f"{path} line {line}: not valid YAML: {error.problem}{hint}") from None
    except yaml.YAMLError:
        raise ConfigError(f"{path} is not text in UTF-8: save it in that encoding") from None
    except RecursionError:
        raise ConfigError(f"{path} is nested too deeply for a manifest") from None
    except ValueError as error:  # such as the date 2027-13-01
        raise ConfigError(f"{path}: not valid YAML: {error}") from None
    if not models:
        raise ConfigError(f"{path} has no document with `kind: ServedModel`")
    names = [name for model in models for name in model.names]
    if "" in names:
        raise ConfigError(f"{path}: metadata.name is empty: clients put it in `model`")
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise ConfigError(f"{path}: two ServedModels are served as {repeated!r}: rename one")
    return models


def _documents(path: Path, data: bytes) -> Iterator[tuple[yaml.Node, dict[str, Any]]]:
    loader = yaml.SafeLoader(data)
    while loader.check_node() and (node := loader.get_node()):
        _check_keys(path, node)
        try:
            document = loader.construct_document(node)
        except (AttributeError, LookupError):  # how PyYAML fails on `!!bool maybe`
            raise ConfigError(f"{path}: not valid YAML: a value does not fit its !! tag") from None
        if isinstance(document, dict) and isinstance(document.get("items"), list):
            items = enumerate(document["items"])  # as `kubectl get -o yaml` prints them
            found = [(_node_at(node, ("items", number))[0], item) for number, item in items]
        else:
            found = [(node, document)]
        for place, item in found:
            if item is not None and not isinstance(item, dict):
                raise ConfigError(
                    f"{path} line {place.start_mark.line + 1}: "
                    "a manifest starts with the fields apiVersion, kind, metadata and spec"
                )
            if item and _is_meant_for_us(item):
                yield place, item


def _is_meant_for_us(document: dict[str, Any]) -> bool:
    """A misspelt or missing kind must be reported, not passed over."""
    kind = document.get("kind")
    if not kind or difflib.get_close_matches(str(kind).lower(), ["servedmodel"], cutoff=0.8):
        return True
    return str(document.get("apiVersion")).startswith(GROUP) and kind != "CacheBenchmark"


def _check_keys(path: Path, root: yaml.Node) -> None:
    """PyYAML lets a repeated key win silently, and aliases expand without limit."""
    nodes = [root]
    for node in nodes:
        if isinstance(node, yaml.SequenceNode):
            nodes += node.value
        elif isinstance(node, yaml.MappingNode):
            seen = set()
            for key, value in node.value:
                if isinstance(key, yaml.ScalarNode):
                    if key.value in seen:
                        hint = ": put `---` between documents" if node is root else ""
                        where = f"{path} line {key.start_mark.line + 1}"
                        raise ConfigError(f"{where}: {key.value!r} is given twice{hint}")
                    seen.add(key.value)
                nodes.append(value)
        if len(nodes) > MAX_VALUES:
            raise ConfigError(f"{path} expands to over {MAX_VALUES:,} values: check its aliases")


def _validated(path: Path, node: yaml.Node, document: dict[str, Any]) -> ServedModel:
    document.pop("status", None)
    try:
        # As in a cluster, only the camelCase spelling counts.
        return ServedModel.model_validate(_without_nulls(document), by_name=False)
    except ValidationError as error:
        problems = list(_once_per_quantity(error.errors()))
    # A misspelt field is also missing, which need not be said.
    misspelt = {
        (*problem["loc"][:-1], _nearest_field(problem["loc"]))
        for problem in problems
        if problem["type"] == "extra_forbidden"
    }
    problems = [p for p in problems if p["type"] != "missing" or p["loc"] not in misspelt]
    lines = [f"{path} line {_node_at(node, p['loc'])[1]}: {_explain(p)}" for p in problems]
    raise ConfigError("\n       ".join(lines[:_MAX_PROBLEMS]))


def _once_per_quantity(problems: Sequence[ErrorDetails]) -> Iterator[ErrorDetails]:
    """A quantity may be a whole number or text, and pydantic reports it as each."""
    for problem in problems:
        kind = problem["loc"][-1] if "resources" in problem["loc"][:-3] else None
        if kind == "constrained-str":
            problem["loc"] = problem["loc"][:-1]
            problem["msg"] = "should be a quantity such as 2, 500m or 8Gi"
            problem["type"] = "quantity"
        if kind != "int":
            yield problem


def _without_nulls(value: Any) -> Any:
    """A key with nothing under it, as when its fields are commented out, takes its default."""
    if not isinstance(value, dict):
        return value
    return {key: _without_nulls(item) for key, item in value.items() if item is not None}


def _explain(problem: ErrorDetails) -> str:
    place = problem["loc"]
    name = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place)[1:]
    if problem["type"] == "missing":
        return f"{name} is required"
    if problem["type"] == "extra_forbidden":
        return f"{name} is not a field; {_advice(place)}"
    wanted = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if problem["type"] == "value_error":  # our own checks, which name the field
        return wanted
    if problem["type"] == "model_type":
        wanted = f"should hold fields, such as {', '.join(list(_fields_at(place))[:3])}"
    elif _is_duration(place):
        wanted = "should be a duration such as 30s, 5m or 1h30m"
    elif problem["type"] == "string_type" and not isinstance(problem["input"], dict | list):
        wanted = "should be text: put it in quotes"
    return f"{name} is {repr(problem['input'])[:80]}: {wanted}"


def _advice(place: Sequence[int | str]) -> str:
    if nearest := _nearest_field(place):
        return f"did you mean {nearest}?"
    for name in _field_paths(ServedModel):
        if name.rpartition(".")[2] == place[-1] and name.startswith("spec."):
            return f"did you mean {name}? Check the indentation."
    return f"choose from {', '.join(_fields_at(place[:-1]))}"


def _nearest_field(place: Sequence[int | str]) -> str | None:
    fields = {name.lower(): name for name in _fields_at(place[:-1])}
    nearest = difflib.get_close_matches(str(place[-1]).lower(), fields, n=1, cutoff=0.7)
    return fields[nearest[0]] if nearest else None


def _is_duration(place: Sequence[int | str]) -> bool:
    field = _fields_at(place[:-1]).get(str(place[-1])) if place else None
    return any(
        getattr(rule, "pattern", None) == _DURATION_PATTERN
        for rule in (field.metadata if field else ())
    )


def _fields_at(place: Sequence[int | str]) -> dict[str, Any]:
    fields = _fields_of(ServedModel)
    for part in place:
        if isinstance(part, str):
            fields = _fields_of(fields[part].annotation) if part in fields else {}
    return fields


def _fields_of(annotation: Any) -> dict[str, Any]:
    """By their spelling in YAML, looking inside lists and optional values."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return {field.alias or name: field for name, field in annotation.model_fields.items()}
    return next(filter(None, map(_fields_of, typing.get_args(annotation))), {})


def _field_paths(annotation: Any) -> Iterator[str]:
    for name, field in _fields_of(annotation).items():
        yield name
        yield from (f"{name}.{inner}" for inner in _field_paths(field.annotation))


def _node_at(node: yaml.Node, place: Sequence[int | str]) -> tuple[yaml.Node, int]:
    """The deepest node that exists on the way to `place`, and its line."""
    line = node.start_mark.line
    for part in place:
        if isinstance(node, yaml.SequenceNode) and isinstance(part, int):
            node = node.value[part]
            line = node.start_mark.line
        elif isinstance(node, yaml.MappingNode):
            pair = next((pair for pair in node.value if pair[0].value == part), None)
            if pair is None:
                break
            line, node = pair[0].start_mark.line, pair[1]
    return node, line + 1
