"""A chat reply's text → its reasoning, content and tool calls, as the text arrives.

The result does not depend on how the text is cut up, so a stream adds up to the whole reply.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from breakeven_engine.server.dialects import ARGUMENTS_MARK, CALL_ID_MARK, Call, Dialect, read_calls
from breakeven_engine.server.schemas import Schema
from breakeven_engine.server.text import open_from


@dataclass(frozen=True, slots=True)
class Expected:
    """What a request's replies may hold."""

    dialect: Dialect
    thinking: bool = False
    """Whether the prompt has opened the reasoning."""
    may_think: bool = False
    tools: Mapping[str, Schema] = field(default_factory=dict)
    """The parameters of each function that may be called."""
    one_call: bool = False

    @property
    def marks(self) -> frozenset[str]:
        dialect = self.dialect
        calls = (dialect.opener, dialect.closer, ARGUMENTS_MARK, CALL_ID_MARK) if self.tools else ()
        return frozenset((*calls, *(dialect.thinking or ())))


@dataclass(slots=True)
class Parts:
    reasoning: list[str] = field(default_factory=list)
    content: list[str] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)


class MessageReader:
    """Each state takes what it can from the held text, and returns whether another follows it."""

    def __init__(self, expected: Expected) -> None:
        self.called = False
        self.complete = False
        """It has the one call that the client allows."""
        self._expected, self._dialect = expected, expected.dialect
        self._parts = Parts()
        self._held = ""
        self._gap = ""
        self._searched = 0
        self._after_mark = expected.thinking
        self._state: Callable[[bool], bool] = self._reasoning if expected.thinking else self._start

    def push(self, text: str, *, last: bool) -> None:
        self._held += text
        while not self.complete and self._state(last):
            pass

    def take(self) -> Parts:
        parts, self._parts = self._parts, Parts()
        return parts

    def _start(self, last: bool) -> bool:
        if self._expected.may_think and self._dialect.thinking:
            opener, text = self._dialect.thinking[0], self._held.lstrip()
            if text.startswith(opener):
                self._held = text.removeprefix(opener)
                return self._enter(self._reasoning)
            if opener.startswith(text) and not last:
                return False
        self._state = self._answer
        return True

    def _reasoning(self, last: bool) -> bool:
        assert self._dialect.thinking
        closed = self._pass_until(self._dialect.thinking[1], self._parts.reasoning, last)
        return closed and self._enter(self._answer)

    def _answer(self, last: bool) -> bool:
        unmarked = self._expected.tools and not self._dialect.opener
        text = self._held.lstrip()
        if unmarked and not text and not last:
            return False
        self._state = self._call if unmarked and text.startswith("{") else self._content
        return True

    def _content(self, last: bool) -> bool:
        opener = self._dialect.opener if self._expected.tools else ""
        return self._pass_until(opener, self._parts.content, last) and self._enter(self._call)

    def _call(self, last: bool) -> bool:
        """A call goes out once it is whole. One that never parses was content after all."""
        closer = self._dialect.closer
        while closer and (end := self._held.find(closer, self._searched)) >= 0:
            self._searched = end + len(closer)
            if self._accept(self._held[:end], self._held[self._searched :]):
                return True
        if last and not self._accept(self._held, ""):
            self._parts.content.append(self._gap + self._dialect.opener + self._held)
            return False
        return last

    def _accept(self, text: str, after: str) -> bool:
        calls, rest = read_calls(self._dialect, text, self._expected.tools)
        if not calls:
            return False
        self._parts.calls += calls[:1] if self._expected.one_call else calls
        self.called, self.complete = True, self._expected.one_call
        self._held, self._searched = rest + after, 0
        return self._enter(self._content)

    def _enter(self, state: Callable[[bool], bool]) -> bool:
        self._state, self._after_mark = state, True
        return True

    def _pass_until(self, mark: str, into: list[str], last: bool) -> bool:
        """White space on either side of a mark belongs to the mark."""
        text = self._held.lstrip() if self._after_mark else self._held
        before, found, after = text.partition(mark) if mark else (text, "", "")
        if found:
            passed, self._held = before.rstrip(), after
            self._gap = before[len(passed) :]
        else:
            passed = text[: open_from(text, mark)].rstrip() if mark and not last else text
            self._held = text[len(passed) :]
        if passed:
            into.append(passed)
            self._after_mark = False
        return bool(found)
