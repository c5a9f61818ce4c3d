"""Calls and reasoning as each family's real chat template writes them: read back, and forced."""

import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer
from tokenizers import AddedToken, Tokenizer

from breakeven_core.errors import RequestError
from breakeven_core.prompts import Prompter
from breakeven_engine.messages import Output
from breakeven_engine.server.choices import ChatChoice
from breakeven_engine.server.demands import demands_of
from breakeven_engine.server.dialects import Dialect, dialect_of
from breakeven_engine.server.message import Expected, MessageReader
from breakeven_engine.server.options import ChatOptions
from breakeven_engine.server.vocabulary import Vocabulary
from tests.support.tokenizer import byte_tokenizer, save_tokenizer

END = 257
BOOKING = {
    "type": "object",
    "properties": {
        "zip": {"type": "string", "maxLength": 12},
        "seats": {"type": "integer", "minimum": 0, "maximum": 9},
        "cabin": {"enum": ["economy", "business"]},
        "who": {"$ref": "#/$defs/Person"},
        "note": {"anyOf": [{"type": "string", "maxLength": 20}, {"type": "null"}]},
    },
    "required": ["zip", "seats", "who"],
    "additionalProperties": False,
    "$defs": {
        "Person": {
            "type": "object",
            "properties": {"adult": {"type": "boolean"}},
            "required": ["adult"],
            "additionalProperties": False,
        }
    },
}
TOOLS = [
    {"type": "function", "function": {"name": "book", "description": "", "parameters": BOOKING}},
    {"type": "function", "function": {"name": "book_nothing", "description": ""}},
]
ARGUMENTS = {
    "zip": "78750",
    "seats": 2,
    "cabin": "economy",
    "who": {"adult": True},
    "note": 'é "\n}',
}
QUESTION = [{"role": "user", "content": "Book it."}]
ANSWER = {"type": "json_schema", "json_schema": {"name": "a", "schema": BOOKING}}

_TAGS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
# The marks that are tokens of their own in each family's tokenizer: plain ones, then special ones.
TEMPLATES = {
    "llama3_1": ([], ["<|eot_id|>"]),
    "llama3_2": ([], ["<|eot_id|>"]),
    "qwen2_5": (_TAGS[:2], []),
    "qwen3": (_TAGS, []),
    "qwen3_coder": (_TAGS, []),
    "qwen3_5_think": (_TAGS, []),
    "nemotron_3_nano": (_TAGS, []),
    "mistral_7b_v0_3": ([], ["[TOOL_CALLS]"]),
    "mistral_nemo": ([], ["[TOOL_CALLS]"]),
    "mistral_medium_3_5": ([], ["[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"]),
    "smollm2": ([], []),
    "nemotron_nano_2": ([], []),
}
# trl does not ship Nemotron Nano 2's template. This one writes a turn as that does.
_NEMOTRON_NANO_2 = """{{ tools | tojson }}{% for m in messages %}{{ m.role }}
{{ m.content }}{% if m.tool_calls %}<TOOLCALL>{{ m.tool_calls | map(attribute='function') | list \
| tojson }}</TOOLCALL>{% endif %}<|im_end|>{% endfor %}{% if add_generation_prompt %}assistant
{{ '<think>\n' if enable_thinking else '<think></think>' }}{% endif %}"""


class Family:
    def __init__(self, name, templates, folder):
        tokenizer = Tokenizer.from_file(str(byte_tokenizer(folder) / "tokenizer.json"))
        tokenizer.add_tokens([AddedToken(mark, normalized=False) for mark in TEMPLATES[name][0]])
        tokenizer.add_special_tokens(TEMPLATES[name][1])
        path = templates / f"{name}.jinja"
        text = _NEMOTRON_NANO_2 if name == "nemotron_nano_2" else path.read_text()
        self.name, self.prompter = name, Prompter(save_tokenizer(tokenizer, folder, text))
        self.dialect = dialect_of(text, self.prompter.knows_tools)
        self.vocabulary = Vocabulary(self.prompter.tokenizer)
        self.guide = LLTokenizer(self.prompter.tokenizer.to_str(), 272, END)

    def text(self, body):
        return self.vocabulary.decode_with_marks(self.prompter.chat(body).tokens.tolist())

    def ask(self, think=False, **fields):
        body = {"messages": QUESTION, "tools": TOOLS, **fields}
        body["chat_template_kwargs"] = {"enable_thinking": think}
        options, prompt = ChatOptions.parse(body, {}), self.prompter.chat(body).tokens
        return options, demands_of(body, options, prompt, self.dialect, self.vocabulary)

    def written(self, *calls):
        """The text of a turn with these calls, cut out of what the template renders."""
        listed = [
            {"id": f"call_{n}", "type": "function", "function": {"name": name, "arguments": each}}
            for n, (name, each) in enumerate(calls)
        ]
        results = [{"role": "tool", "tool_call_id": call["id"], "content": "ok"} for call in listed]
        turn = {"role": "assistant", "tool_calls": listed}
        text = self.text({"messages": [*QUESTION, turn, *results], "tools": TOOLS})
        text = text[text.index("Book it.") :]
        text = text[text.index(self.dialect.opener or "{") :]
        return text.partition("<|eot_id|>")[0].partition("<|im_end|>")[0]

    def read(self, tokens, **fields):
        options, demands = self.ask(**fields)
        choice = ChatChoice(options, self.vocabulary, demands.expected)
        outputs = [Output(0, token, 0, "stop" if token == END else None) for token in tokens]
        choice.add(outputs, frozenset([END]))
        return choice.take(0, streamed=False)

    def tokens(self, text):
        return [*self.prompter.tokenizer.encode(text, add_special_tokens=False).ids, END]

    def matcher(self, **fields):
        matcher = LLMatcher(self.guide, self.ask(**fields)[1].grammar, log_level=0)
        assert not matcher.get_error()
        return matcher

    def allows(self, text, **fields):
        matcher = self.matcher(**fields)
        for token in self.tokens(text):
            if not matcher.compute_logit_bias()[token]:
                return False
            matcher.consume_token(token)
        return True

    def babble(self, seed, **fields):
        """What a model that knows nothing says under the grammar. It likes to end things."""
        matcher, chance, tokens = self.matcher(**fields), random.Random(seed), []
        while END not in tokens:
            allowed = [token for token, ok in enumerate(matcher.compute_logit_bias()) if ok]
            assert not matcher.get_error() and len(tokens) < 5000
            weights = [1 if token < 256 and chr(token) not in '"}]' else 40 for token in allowed]
            tokens += chance.choices(allowed, weights)
            matcher.consume_token(tokens[-1])
        return tokens


@pytest.fixture(scope="module", params=TEMPLATES)
def family(request, templates, tmp_path_factory):
    return Family(request.param, templates, tmp_path_factory.mktemp(request.param))


def calls_of(choice):
    functions = [call["function"] for call in choice["message"].get("tool_calls", ())]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


def two_calls(family):
    calls = [("book", ARGUMENTS), ("book_nothing", {})]
    return calls[:1] if family.name.startswith("llama") else calls


def fits_booking(arguments):
    return (
        len(arguments["zip"]) <= 12
        and arguments["seats"] in range(10)
        and isinstance(arguments["who"]["adult"], bool)
        and arguments.get("cabin", "economy") in ("economy", "business")
    )


def test_calls_are_read_back_as_the_template_writes_them(family):
    choice = family.read(family.tokens(family.written(*two_calls(family))))
    assert calls_of(choice) == two_calls(family)
    assert (choice["message"]["content"], choice["finish_reason"]) == (None, "tool_calls")


def test_only_the_first_call_counts_without_parallel_calls(family):
    tokens = family.tokens(family.written(*two_calls(family)))
    assert calls_of(family.read(tokens, parallel_tool_calls=False)) == [("book", ARGUMENTS)]


def test_the_grammar_allows_calls_as_the_template_writes_them(family):
    text = family.written(*two_calls(family))
    for number in range(2):  # ids are the client's, so a forced call has none
        text = text.replace(f', "id": "000call_{number}"', "")
    assert family.allows(text, tool_choice="required")
    assert family.allows(text, response_format=ANSWER)
    assert not family.allows(text.replace("book", "cook"), tool_choice="required")
    assert not family.allows("Hello.", tool_choice="required")


@pytest.mark.parametrize("think", [False, True])
def test_whatever_the_grammar_allows_is_read_as_valid_calls(family, think):
    if think and family.name == "nemotron_nano_2":
        pytest.skip("babble never spells out the end of the reasoning")
    named = {"type": "function", "function": {"name": "book"}}
    for seed in range(4):
        fields = {"think": think, "tool_choice": named if seed % 2 else "required"}
        choice = family.read(family.babble(seed, **fields), **fields)
        assert choice["finish_reason"] == "tool_calls" and not choice["message"]["content"]
        assert seed % 2 == 0 or [name for name, _ in calls_of(choice)] == ["book"]
        for name, arguments in calls_of(choice):
            assert fits_booking(arguments) if name == "book" else arguments == {}


def test_a_response_format_holds_beside_tools_and_after_reasoning(family):
    answer = json.dumps(ARGUMENTS, ensure_ascii=False, indent=2)
    thought = ""
    if marks := family.dialect.thinking:
        opened = family.ask(think=True)[1].expected.thinking
        thought = f"{marks[0] * (not opened)}\nHm, {{ or <b>.\n{marks[1]}\n\n"
    assert family.allows(thought + answer, think=True, response_format=ANSWER)
    assert not family.allows(f"{thought}Sure: {answer}", think=True, response_format=ANSWER)
    message = family.read(family.tokens(thought + answer), think=True)["message"]
    assert message["content"] == answer
    assert message.get("reasoning_content") == ("Hm, { or <b>." if thought else None)


def test_a_strict_tool_leaves_text_free_and_calls_bound(family):
    tools = [{"type": "function", "function": {**TOOLS[0]["function"], "strict": True}}]
    call = family.written(("book", ARGUMENTS)).replace(', "id": "000call_0"', "")
    lead = "One moment.\n" if family.dialect.opener else ""
    assert family.allows("It is <b>booked</b>.", tools=tools)
    assert family.allows(lead + call, tools=tools)
    assert not family.allows(lead + call.replace("economy", "first"), tools=tools)
    choice = family.read(family.tokens(lead + call), tools=tools)
    assert choice["message"]["content"] == (lead.strip() or None) and calls_of(choice)


def test_allowed_tools_narrow_the_choice(family):
    allowed = {
        "mode": "auto",
        "tools": [{"type": "function", "function": {"name": "book_nothing"}}],
    }
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    for name, arguments in [("book", ARGUMENTS), ("book_nothing", {})]:
        call = family.written((name, arguments)).replace(', "id": "000call_0"', "")
        assert family.allows(call, tool_choice=choice) == (name == "book_nothing")
    assert family.allows("Hello.", tool_choice=choice)


def test_with_no_tool_to_choose_the_prompt_is_the_same_and_nothing_is_a_call(family):
    body = {"messages": QUESTION, "tools": TOOLS}
    assert family.text(body) == family.text(body | {"tool_choice": "none"})
    assert "book_nothing" in family.text(body)
    tokens = family.tokens(family.written(("book", ARGUMENTS)))
    choice = family.read(tokens, tool_choice="none")
    assert not calls_of(choice) and choice["finish_reason"] == "stop"
    banned = family.ask(tool_choice="none")[1].bias
    assert list(banned) == (tokens[:1] if tokens[0] > END else [])


def one_parameter(schema, strict=True, **beside):
    parameters = {"type": "object", "properties": {"a": schema}, "required": ["a"], **beside}
    return {"name": "f", "description": "", "strict": strict, "parameters": parameters}


def takes(family, function, value):
    """Whether a call with this value is allowed. If so, it must also be read back."""
    fields = {"tools": [{"type": "function", "function": function}], "tool_choice": "required"}
    text = family.written(("f", {"a": value})).replace(', "id": "000call_0"', "")
    if not family.allows(text, **fields):
        return False
    assert calls_of(family.read(family.tokens(text), **fields)) == [("f", {"a": value})]
    return True


DIGIT = {"type": "integer", "maximum": 9}
DEFINED = {"$defs": {"D": DIGIT}}
RECURSIVE = {"$ref": "#/$defs/R", "$defs": {"R": one_parameter(DIGIT)["parameters"]}}
SHAPES = {
    "a reference to a sibling": (
        one_parameter(
            {},
            properties={
                "b": {"anyOf": [DIGIT]},
                "a": {"items": {"$ref": "#/properties/b/anyOf/0"}},
            },
        ),
        [1],
        [10],
    ),
    "a reference to the root": (
        one_parameter({"type": "array", "items": {"$ref": "#"}}),
        [{"a": []}],
        [[]],
    ),
    "a root that is a reference": (one_parameter({}) | {"parameters": RECURSIVE}, 1, 10),
    "an allOf of one": (one_parameter({"allOf": [{"$ref": "#/$defs/D"}]}, **DEFINED), 1, 10),
    "keywords beside a union": (one_parameter({**DIGIT, "anyOf": [{"minimum": 1}]}), 1, 10),
    "an enum without one of its types": (
        one_parameter({"type": ["string", "null"], "enum": ["F", "C"]}),
        "F",
        "K",
    ),
    "an enum of mixed types": (one_parameter({"enum": ["all", 1]}), "all", 2),
    "an enum of numbers": (one_parameter({"enum": [1, 2.5]}), 1, 2),
    "a date": (one_parameter({"type": "string", "format": "date"}), "2028-02-29", "2027-04-31"),
    "a moment": (
        one_parameter({"type": "string", "format": "date-time"}),
        "2027-12-31T23:59:00.5+01:00",
        "2027-12-31 at noon",
    ),
    "an address": (one_parameter({"type": "string", "format": "email"}), "a.b@c-d.example", "a@"),
    "a loose look-ahead": (
        one_parameter({"type": "string", "pattern": "^(?!x)", "maxLength": 2}, strict=False),
        "ab",
        "abc",
    ),
    "a loose null": (one_parameter(DIGIT, strict=False, required=None), 1, 10),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_schemas_as_libraries_write_them_bind_a_call(family, shape):
    function, fitting, other = SHAPES[shape]
    assert takes(family, function, fitting) and not takes(family, function, other)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "string", "enum": [1]}, "no value fits"),
        ({"type": "string", "format": "ipv6"}, "cannot have the format 'ipv6'"),
        ({"anyOf": [{"const": str(n)} for n in range(100)]}, "too many alternatives"),
    ],
)
def test_a_strict_schema_that_tags_cannot_keep_is_refused(templates, tmp_path, schema, cause):
    with pytest.raises(RequestError, match=cause):
        Family("qwen3_coder", templates, tmp_path).ask(tools=[{"function": one_parameter(schema)}])


def test_every_opening_system_message_reaches_the_prompt(family):
    opening = [{"role": "system", "content": "Rule 1"}, {"role": "developer", "content": "Rule 2"}]
    text = family.text({"messages": [*opening, *QUESTION]})
    assert "Rule 1" in text and "Rule 2" in text


@pytest.mark.parametrize("nothing", ["", " ", "null", None])
def test_a_call_without_arguments_is_written_alike_however_it_is_sent(family, nothing):
    assert family.written(("book_nothing", nothing)) == family.written(("book_nothing", "{}"))


def test_a_malformed_call_comes_back_as_content(family):
    text = family.written(("book", ARGUMENTS))[:-30]
    text = f"Like so: {text}" if family.dialect.opener else text
    choice = family.read(family.tokens(text))
    assert not calls_of(choice) and choice["message"]["content"] == text


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tool_choice": "any"}, "tool_choice must be"),
        ({"tool_choice": "required", "tools": []}, "no tool to call"),
        ({"tool_choice": {"type": "function", "function": {"name": "x"}}}, "'x', which is not in"),
        ({"tool_choice": "required", "ignore_eos": True}, "ignore_eos cannot be combined"),
        (
            {"tools": [{"type": "custom", "custom": {"name": "x"}}]},
            r"tools\[0\] must be a function",
        ),
        ({"tools": [{"type": "function", "function": {"name": ""}}]}, "with a name"),
        ({"response_format": {"type": "json_schema"}}, "schema is missing"),
        ({"response_format": {"type": "regex"}}, "response_format.type"),
    ],
)
def test_a_choice_that_cannot_be_met_is_refused(templates, tmp_path, fields, cause):
    with pytest.raises(RequestError, match=cause):
        Family("qwen3", templates, tmp_path).ask(**fields)


PIECES = [*_TAGS, '{"name": "f", "arguments": {"a": "', '"}}', "<", "</t", "\n", " ", "a", "{"]


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=12), st.booleans(), st.booleans(), st.data())
def test_a_stream_adds_up_to_the_whole_however_it_is_cut(pieces, opened, marked, data):
    marks = ("<tool_call>", "</tool_call>") if marked else ()
    dialect = Dialect("object", *marks, thinking=("<think>", "</think>"))
    text = "".join(pieces)

    def read(cuts):
        reader = MessageReader(Expected(dialect, opened, True, {"f": {}}))
        for start, end in zip([0, *cuts], [*cuts, None], strict=True):
            reader.push(text[start:end], last=end is None)
        parts = reader.take()
        return "".join(parts.reasoning), "".join(parts.content), parts.calls

    assert read(sorted(data.draw(st.lists(st.integers(0, len(text)))))) == read([])
