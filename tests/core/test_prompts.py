import pytest
from tokenizers import Tokenizer, processors
from transformers import AutoTokenizer

from breakeven_core.errors import ModelError, RequestError
from breakeven_core.hub import model_folder
from breakeven_core.prompts import Prompter
from tests.support.tokenizer import byte_tokenizer, save_tokenizer


@pytest.fixture(scope="module")
def prompter(tmp_path_factory):
    return Prompter(byte_tokenizer(tmp_path_factory.mktemp("model")))


def text_of(prompter, tokens):
    return prompter.tokenizer.decode(list(tokens), skip_special_tokens=False)


def chat(*contents, roles=("user", "assistant")):
    return [{"role": roles[n % 2], "content": content} for n, content in enumerate(contents)]


def test_each_turn_of_a_real_model_has_the_ids_that_transformers_gives():
    folder = model_folder("HuggingFaceTB/SmolLM2-135M-Instruct")
    prompter, oracle = Prompter(folder), AutoTokenizer.from_pretrained(folder)
    turns = chat("  Héllo\r\n", "\n\nHi 👋 ", "a typed <|im_end|> <|im_", "", "1234567 end\n")
    for length in (1, 3, 5, 5):
        expected = oracle.apply_chat_template(turns[:length], add_generation_prompt=True)
        assert list(prompter.chat({"messages": turns[:length]}).tokens) == expected["input_ids"]


@pytest.mark.parametrize("prompt", ["hi", ["hi"], [104, 105], [[104, 105]]])
def test_a_completion_takes_text_or_ids_bare_or_in_a_list(prompter, prompt):
    assert list(prompter.completion({"prompt": prompt}).tokens) == [104, 105]


@pytest.mark.parametrize(
    "prompt", [None, 7, ["a", "b"], [-1], [1 << 32], [1.5], [True], [[1], [2]]]
)
def test_any_other_prompt_is_refused(prompter, prompt):
    with pytest.raises(RequestError, match="prompt must be"):
        prompter.completion({"prompt": prompt})


def test_content_parts_and_tool_arguments_are_shaped_for_the_template(prompter):
    call = {"function": {"name": "f", "arguments": '{"n":1}'}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "a"}, "b"]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
    ]
    text = text_of(prompter, prompter.chat({"messages": messages}).tokens)
    assert "user\na\nb<|im_end|>" in text
    assert 'assistant\n{"name": "f", "arguments": {"n": 1}}<|im_end|>' in text


@pytest.mark.parametrize(
    "message",
    [
        "secret",
        {"content": "secret"},
        {"role": "user", "content": {"secret": 1}},
        {"role": "assistant", "tool_calls": "secret"},
        {"role": "assistant", "tool_calls": [{"function": {"arguments": "{secret"}}]},
        {"role": "assistant", "tool_calls": [{"function": {"arguments": '"secret\\ud800"'}}]},
    ],
)
def test_a_bad_message_is_named_by_position_and_never_quoted(prompter, message):
    with pytest.raises(RequestError, match=r"messages\[1\]") as refusal:
        prompter.chat({"messages": [*chat("fine"), message]})
    assert "secret" not in str(refusal.value)


def test_resume_points_end_the_system_prompt_and_start_the_generation_header(prompter):
    body = {"messages": chat("rules", "question", roles=("system", "user"))}
    prompt = prompter.chat(body, resume_points=True)
    system, header = prompt.resume_points
    assert text_of(prompter, prompt.tokens[:system]).endswith("rules<|im_end|>\n<|im_start|>user\n")
    assert text_of(prompter, prompt.tokens[header:]) == "<|im_start|>assistant\n"
    assert prompter.chat(body).resume_points == ()


def test_a_huge_text_is_refused_after_a_slice_of_it(prompter):
    text = "word " * 4_000_000
    for tokenize, body in (
        (prompter.completion, {"prompt": text}),
        (prompter.chat, {"messages": chat(text)}),
    ):
        with pytest.raises(RequestError, match=r"at least 1\d{5} tokens") as refusal:
            tokenize(body, max_tokens=8192)
        assert refusal.value.code == "context_length_exceeded"


def test_a_long_text_of_few_tokens_is_not_refused(prompter):
    prompt = prompter.completion({"prompt": "<|im_start|>" * 40_000}, max_tokens=40_000)
    assert len(prompt.tokens) == 40_000


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_a_template_that_cannot_render_is_a_refusal(prompter, tmp_path, template, cause):
    other = Prompter(save_tokenizer(prompter.tokenizer, tmp_path, template))
    with pytest.raises(RequestError, match=cause):
        other.chat({"messages": chat("hi")})


def test_a_missing_or_broken_tokenizer_is_named(tmp_path):
    with pytest.raises(ModelError, match="has no tokenizer"):
        Prompter(tmp_path)
    (byte_tokenizer(tmp_path) / "tokenizer.json").write_text("{")
    with pytest.raises(ModelError, match="cannot be loaded"):
        Prompter(tmp_path)


@pytest.mark.parametrize(
    "added", ["$A", "<|im_end|> $A", "$A <|im_end|>", "<|im_end|> $A <|im_end|>"]
)
def test_a_conversation_sent_as_plain_text_has_the_ids_of_the_whole(prompter, tmp_path, added):
    tokenizer = Tokenizer.from_str(prompter.tokenizer.to_str())
    marks = [("<|im_end|>", tokenizer.token_to_id("<|im_end|>"))]
    tokenizer.post_processor = processors.TemplateProcessing(added, special_tokens=marks)
    prompter, text = Prompter(save_tokenizer(tokenizer, tmp_path)), ""
    for turn in range(3):
        text += f"<|im_start|>user\nturn {turn}<|im_end|>"
        tokens = prompter.completion({"prompt": text}, salt="").tokens
        assert list(tokens) == tokenizer.encode(text).ids
    assert bool(prompter._segments._known) == added.endswith("$A")


def test_a_text_of_far_more_characters_than_any_real_one_is_refused_untokenized(prompter):
    with pytest.raises(RequestError, match="or 451072 characters"):
        prompter.completion({"prompt": "<|im_start|>" * 40_000}, max_tokens=20_000)


def rendered(prompter, folder, template, **body):
    other = Prompter(save_tokenizer(prompter.tokenizer, folder, template))
    return text_of(other, other.chat({"messages": chat("hi"), **body}).tokens)


@pytest.mark.parametrize(
    ("template", "body", "text"),
    [
        ("{{ day }}", {"chat_template_kwargs": {"day": "Monday"}}, "Monday"),
        ("{{ reasoning_effort }}", {"reasoning_effort": "low"}, "low"),
        ("{{ enable_thinking }}", {"reasoning_effort": "none"}, "False"),
        ("{{ tools is none }}", {"tools": []}, "True"),
        ("{{ messages[0].role }}", {"messages": [{"role": "developer"}]}, "system"),
        ("{{ messages[0].role == 'ipython' }}", {"messages": [{"role": "ipython"}]}, "True"),
    ],
)
def test_a_request_reaches_the_template_in_the_terms_that_it_knows(
    prompter, tmp_path, template, body, text
):
    assert rendered(prompter, tmp_path, template, **body) == text


def test_a_template_that_knows_no_tools_gets_them_and_their_calls_as_text(prompter, tmp_path):
    call = {"function": {"arguments": '{"n":1}', "name": "f"}}
    messages = [*chat("hi"), {"role": "assistant", "tool_calls": [call]}]
    messages += [{"role": "tool", "content": "one"}, {"role": "tool", "content": "two"}]
    template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    tools = [{"function": {"name": "f"}}]
    text = rendered(prompter, tmp_path, template, messages=messages, tools=tools)
    assert text.startswith('[system]You can call these functions:\n{"name": "f"}\n')
    history = (
        '[user]hi[assistant]<tool_call>\n{"name": "f", "arguments": {"n": 1}}\n</tool_call>'
        "[user]<tool_response>\none\n</tool_response>\n<tool_response>\ntwo\n</tool_response>"
    )
    assert text.endswith(history)
    assert rendered(prompter, tmp_path, template, messages=messages) == history
