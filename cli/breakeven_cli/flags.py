"""Flags from a settings model, so that a setting is declared only once."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, get_args, get_origin

from pydantic import ValidationError
from typer import Option

from breakeven_core.errors import ConfigError
from breakeven_core.settings import Schema

Command = Callable[..., None]


def settings_flags(schema: type[Schema]) -> Callable[[Command], Command]:
    """Replaces a command's `settings` parameter with one flag for each field of `schema`."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_flags(**flags: Any) -> None:
            given = {name: flags.pop(name) for name in schema.model_fields}
            command(settings=_validated(schema, given), **flags)

        own = dict(inspect.signature(command).parameters)
        del own["settings"]
        flags = [*own.values(), *(_flag(schema, name) for name in schema.model_fields)]
        with_flags.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
        with_flags.__annotations__ = {flag.name: flag.annotation for flag in flags}
        return with_flags

    return decorate


def _flag(schema: type[Schema], name: str) -> inspect.Parameter:
    field = schema.model_fields[name]
    kind, meaning = field.annotation, field.description
    if type(field.default) is int and (choices := get_args(kind)):  # typer's choices are strings
        kind, meaning = int, f"{meaning} One of {', '.join(map(str, choices))}."
    if get_origin(kind) is list:  # typer takes no constraints on items; the schema checks them
        kind = list[int]
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=field.default,
        annotation=Annotated[kind, Option(help=meaning)],
    )


def _validated(schema: type[Schema], given: dict[str, Any]) -> Schema:
    try:
        return schema.model_validate(given, by_alias=False, by_name=True)
    except ValidationError as error:
        problem = error.errors()[0]
        flag = "--" + str(problem["loc"][0]).replace("_", "-")
        raise ConfigError(f"{flag} {problem['input']}: {problem['msg']}") from None
