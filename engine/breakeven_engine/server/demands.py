"""What a request asks its replies to hold, and what it takes to make the model comply."""

from dataclasses import dataclass, field

from breakeven_core.conversation import template_tools
from breakeven_core.errors import RequestError
from breakeven_core.hashing import Tokens
from breakeven_core.prompts import Body
from breakeven_engine.server import schemas
from breakeven_engine.server.dialects import Dialect
from breakeven_engine.server.grammars import reply_grammar
from breakeven_engine.server.message import Expected
from breakeven_engine.server.options import ChatOptions, Options
from breakeven_engine.server.vocabulary import Vocabulary

_BAN = -1e4
_HEADER_TOKENS = 16


@dataclass(slots=True)
class Demands:
    expected: Expected
    grammar: str = ""
    grammar_field: str = ""
    """The request's field that a fault in the grammar is laid to."""
    bias: dict[int, float] = field(default_factory=dict)


def demands_of(
    body: Body, options: Options, prompt: Tokens, dialect: Dialect, vocabulary: Vocabulary
) -> Demands:
    demands = Demands(Expected(Dialect("object")))
    demands.bias = {int(token): amount for token, amount in options.logit_bias.items()}
    strict: set[str] = set()
    must_call = narrowed = False
    if isinstance(options, ChatOptions):
        offered = {
            each["function"]["name"]: each["function"] for each in template_tools(body) or ()
        }
        names, must_call = _chosen(options.tool_choice, list(offered))
        strict = {name for name in names if offered[name].get("strict")}
        narrowed = 0 < len(set(names)) < len(offered)
        named = isinstance(options.tool_choice, dict) and "function" in options.tool_choice
        header = vocabulary.decode_with_marks(prompt[-_HEADER_TOKENS:].tolist()).rstrip()
        opened, closed = (
            map(header.endswith, dialect.thinking) if dialect.thinking else (False, True)
        )
        demands.expected = Expected(
            dialect,
            thinking=opened,
            may_think=not closed,
            tools={name: schemas.opened(offered[name].get("parameters") or {}) for name in names},
            one_call=named or not options.parallel_tool_calls,
        )
        if offered and not names and dialect.opener in vocabulary.special_tokens:
            demands.bias[vocabulary.special_tokens[dialect.opener]] = _BAN

    answer = options.response_format.enforced
    if answer is not None or must_call or strict or narrowed:
        param = "tools" if answer is None or must_call else "response_format"
        if options.ignore_eos:
            raise RequestError(f"ignore_eos cannot be combined with {param}", param="ignore_eos")
        demands.grammar_field = param
        demands.grammar = reply_grammar(
            demands.expected,
            vocabulary.special_tokens,
            answer=answer,
            must_call=must_call,
            strict=strict,
            param=param,
        )
    return demands


def _chosen(choice: object, offered: list[str]) -> tuple[list[str], bool]:
    """The functions that may be called, and whether one must be."""
    match choice:
        case "none":
            return [], False
        case "auto":
            return offered, False
        case "required":
            names, must_call = offered, True
        case {"function": {"name": str(name)}}:
            names, must_call = [name], True
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(tools)}}:
            names, must_call = [_name_of(tool) for tool in tools], mode == "required"
        case _:
            raise _bad_choice('must be "none", "auto", "required", a function or allowed_tools')
    if must_call and not names:
        raise _bad_choice("asks for a call, but there is no tool to call")
    if missing := set(names).difference(offered):
        raise _bad_choice(f"names {min(missing)[:100]!r}, which is not in tools")
    return names, must_call


def _name_of(tool: object) -> str:
    match tool:
        case {"function": {"name": str(name)}}:
            return name
    raise _bad_choice("must list functions by name")


def _bad_choice(problem: str) -> RequestError:
    return RequestError(f"tool_choice {problem}", param="tool_choice")
