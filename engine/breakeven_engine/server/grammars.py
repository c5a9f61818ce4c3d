"""The grammar that a reply must follow, in llguidance's Lark, for `response_format` and tools."""

import json
import re
import time
from collections.abc import Collection, Mapping

from breakeven_core.errors import RequestError
from breakeven_engine.server.dialects import ARGUMENTS_MARK
from breakeven_engine.server.message import Expected
from breakeven_engine.server.schemas import (
    Schema,
    alternatives,
    listed_values,
    loosened,
    properties,
    separable,
)
from breakeven_engine.server.vetting import MOST_CPU_SECONDS

MOST_GRAMMAR_BYTES = 512 << 10

_ANY = "/(?s:.*)/"
_SPACE = r"/[ \n]{1,4}/?"
# With no bound on white space, a model that is lost writes nothing else.
_FORMATTED = {"whitespace_pattern": r"[ \n\t\r]{1,40}"}
# As templates write a call, so that the next turn's prompt hits this reply.
_AS_IN_TEMPLATES = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Without `strict`, OpenAI promises a tool's schema only as far as it can be kept.
_BEST_EFFORT = {"lenient": True, "coerce_one_of": True}
# Without a `type`, these still show that a value is no string.
_STRUCTURE = frozenset({"$ref", "allOf", "items", "properties"})
_DATE = (
    "[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)"
    "|(0[13578]|1[02])-31)|([0-9]{2}(0[48]|[2468][048]|[13579][26])|2000)-02-29"
)
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_MINUTE})"
_HOST = r"[0-9A-Za-z]+(-+[0-9A-Za-z]+)*(\.[0-9A-Za-z]+(-+[0-9A-Za-z]+)*)+"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "email": rf"[0-9A-Za-z_'+-]+(\.[0-9A-Za-z_'+-]+)*@{_HOST}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}


def reply_grammar(
    expected: Expected,
    special_tokens: Mapping[str, int],
    *,
    answer: Schema | None,
    must_call: bool,
    strict: Collection[str],
    param: str,
) -> str:
    """Reasoning is free. After it come calls, or else an answer, which `answer` may constrain."""
    return _Writer(expected, special_tokens, strict, param).grammar(answer, must_call)


class _Writer:
    def __init__(
        self, expected: Expected, special: Mapping[str, int], strict: Collection[str], param: str
    ) -> None:
        self._expected, self._dialect = expected, expected.dialect
        self._special, self._strict, self._param = special, strict, param
        self._rules: list[str] = []
        self._size = 0
        self._deadline = time.thread_time() + MOST_CPU_SECONDS

    def grammar(self, answer: Schema | None, must_call: bool) -> str:
        opener, bodies = self._dialect.opener, []
        free = answer is None and not must_call
        if self._expected.tools:
            lead = self._until(opener) if free and opener else self._mark(opener)
            bodies.append(f"{lead} {self._calls()}")
        if answer is not None and not must_call:
            bodies.append(self._json(answer, _FORMATTED))
        if free:
            bodies.append(self._without(opener) if opener else r"/(?s:[^{\s].*)/")
        body = self._rule(" | ".join(bodies))
        start = body
        if marks := self._dialect.thinking:
            thought = f"{self._until(marks[1])} {'' if free and opener else _SPACE} {body}"
            if self._expected.thinking:
                start = thought
            elif self._expected.may_think:
                start = f"{body} | {self._mark(marks[0])} {thought}"
        return "\n".join([f"start: {start}", *self._rules])

    def _calls(self) -> str:
        """All that follows the first opener."""
        dialect, several = self._dialect, not self._expected.one_call
        call = self._rule(" | ".join(self._call(*tool) for tool in self._expected.tools.items()))
        opener, closer = self._mark(dialect.opener), self._mark(dialect.closer)
        if dialect.form == "list":
            more = f'(", " {call})*' * several
            return f'" "? "[" {call} {more} "]" {closer}'
        if not dialect.opener:  # Llama's template takes one call a turn
            return call
        if dialect.form == "named":
            return f"{call} " + f"({opener} {call})*" * several
        wrapped = rf'"\n" {call} "\n" {closer}'
        return f"{wrapped} " + rf'("\n" {opener} {wrapped})*' * several + r' "\n"?'

    def _call(self, name: str, parameters: Schema) -> str:
        options: Schema = _AS_IN_TEMPLATES
        if name not in self._strict:
            parameters, options = loosened(parameters), options | _BEST_EFFORT
        if self._dialect.form == "xml":
            parameters, carried = separable(parameters)
            listed = parameters.get("required")
            required = set(map(str, listed)) if isinstance(listed, list) else ()
            tags = [
                self._tag(key, alternatives(schema, parameters), carried, options)
                + ("" if key in required else "?")
                for key, schema in properties(parameters).items()
            ]
            return " ".join([_text(f"<function={name}>\n"), *tags, '"</function>"'])
        none = {} if parameters else {"additionalProperties": False}
        arguments = self._json({**parameters, **none, "type": "object"}, options)
        if self._dialect.form == "named":
            return f"{_text(name)} {self._mark(ARGUMENTS_MARK)} {arguments}"
        head = f'"name": {_text(name)}, "{self._dialect.arguments_key}": '
        return f'"{{" {_text(head)} {arguments} "}}"'

    def _tag(self, key: str, schemas: list[Schema] | None, carried: Schema, options: Schema) -> str:
        end, values = "\n</parameter>\n", []
        if schemas is None and "lenient" not in options:
            raise self._refusal(f"the schema of {key[:100]!r} has too many alternatives")
        for schema in [{}] if schemas is None else schemas:
            listed = listed_values(schema)
            kind = schema.get("type") or ("string" if _STRUCTURE.isdisjoint(schema) else None)
            if kind != "string":
                referred = carried if '"$ref"' in json.dumps(schema) else {}
                values.append(f"{self._json(schema | referred, options)} {_text(end)}")
            elif listed is not None:
                values += [_text(f"{each}{end}") for each in listed if isinstance(each, str)]
            else:
                string = self._rule(self._string(schema, "lenient" in options), terminal=True)
                values.append(self._rule(f"{string} {_text(end)}", lazy=True))
        if not values:
            raise self._refusal(f"no value fits the schema of {key[:100]!r}")
        opener = _text(f"<parameter={key}>\n")
        return self._rule(f"{opener} ({' | '.join(values)})")

    def _string(self, schema: Schema, lenient: bool) -> str:
        """A tag's string is not JSON, so llguidance cannot apply the schema to it."""
        terms = [f'~({_ANY} "</parameter>" {_ANY})']
        least, most = schema.get("minLength", 0), schema.get("maxLength", "")
        valid = isinstance(least, int) and (most == "" or isinstance(most, int))
        terms.append(f"/(?s:.{{{least},{most}}})/" if valid else _ANY)
        if lenient:
            return " & ".join(terms)
        if (form := str(schema.get("format"))) in _FORMATS:
            terms.append(f"/{_FORMATS[form]}/")
        elif "format" in schema:
            raise self._refusal(
                f"with this model, a strict tool's string parameter cannot have the format "
                f"{form[:50]!r}: use a pattern, or one of {', '.join(_FORMATS)}"
            )
        if isinstance(pattern := schema.get("pattern"), str):
            inner = re.sub(r"\\.|/|\n", _escaped, pattern.removeprefix("^").removesuffix("$"))
            before = "" if pattern.startswith("^") else "(?s:.*)"
            after = "" if pattern.endswith("$") else "(?s:.*)"
            terms.append(f"/{before}(?:{inner}){after}/")
        return " & ".join(terms)

    def _json(self, schema: Schema, options: Mapping[str, object]) -> str:
        return self._rule(f"%json {json.dumps({**schema, 'x-guidance': options})}")

    def _mark(self, mark: str) -> str:
        if mark in self._special:
            return f"<[{self._special[mark]}]>"
        return _text(mark) if mark else ""

    def _without(self, mark: str) -> str:
        """Any text. The reader goes by text, so a special token must not be spelt out in it."""
        if mark not in self._special:
            return _ANY  # the lazy rule beside it takes over at the mark
        return self._rule(f"/(?s:.+)/ & ~({_ANY} {_text(mark)} {_ANY})", terminal=True) + "?"

    def _until(self, mark: str) -> str:
        if mark in self._special:
            return f"{self._without(mark)} {self._mark(mark)}"
        return self._rule(f"{_ANY} {_text(mark)}", lazy=True)

    def _rule(self, body: str, *, terminal: bool = False, lazy: bool = False) -> str:
        self._size += len(body)
        if self._size > MOST_GRAMMAR_BYTES or time.thread_time() > self._deadline:
            raise self._refusal(
                f"the schemas to enforce are over the limit of "
                f"{MOST_GRAMMAR_BYTES >> 10} KiB, or of {MOST_CPU_SECONDS} s to compile"
            )
        name = f"{'T' if terminal else 'r'}{len(self._rules)}"
        self._rules.append(f"{name}{'[lazy]' * lazy}: {body}")
        return name

    def _refusal(self, problem: str) -> RequestError:
        return RequestError(f"{self._param}: {problem}", param=self._param)


def _text(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _escaped(match: re.Match[str]) -> str:
    """For a regex between slashes. In JSON Schema, digits and words are ASCII."""
    spelt = {"/": r"\/", "\n": r"\n", r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]"}
    return spelt.get(match[0], match[0])
