"""Hybrid models hit under real chat templates, which drop the reasoning of earlier turns."""

import pytest
from tokenizers import Tokenizer

from breakeven_core.prompts import Prompter
from tests.engine.driver import Driver
from tests.support.tokenizer import save_tokenizer

SYSTEM = {"role": "system", "content": "You are a patient teacher of geography. " * 4}


def whole_blocks_in_common(one, other):
    return (
        next(n for n, pair in enumerate(zip(one, other, strict=False)) if len(set(pair)) > 1)
        // 16
        * 16
    )


@pytest.mark.parametrize(
    ("family", "template"), [("qwen3_5", "qwen3_5_think"), ("nemotron_h_moe", "nemotron_3_nano")]
)
def test_each_turn_hits_up_to_where_the_template_diverges(
    tiny, templates, tmp_path, family, template
):
    tokenizer = Tokenizer.from_file(str(tiny(family) / "tokenizer.json"))
    tokenizer.add_tokens(
        ["<think>", "</think>", "assistant"]
    )  # one token each, as in the real ones
    text = (templates / f"{template}.jinja").read_text()
    prompter, driver = Prompter(save_tokenizer(tokenizer, tmp_path, text)), Driver(tiny(family))

    def ask(messages):
        prompt = prompter.chat({"messages": messages}, resume_points=True)
        return driver.checked(list(prompt.tokens), 20, resume_points=prompt.resume_points)

    messages, previous = [SYSTEM], None
    for turn in range(16):  # every alignment of the header to the blocks
        messages.append({"role": "user", "content": "Where is it" + "?" * turn})
        reply = ask(messages)
        if previous:
            shared = whole_blocks_in_common(previous.prompt + previous.tokens, reply.prompt)
            assert reply.cached_tokens == shared > len(previous.prompt) - 24
        messages.append({"role": "assistant", "content": "<think>\nHm.\n</think>\n\nIn Peru."})
        previous = reply

    other = ask([SYSTEM, {"role": "user", "content": "Another conversation altogether."}])
    assert other.cached_tokens == whole_blocks_in_common(other.prompt, previous.prompt)
