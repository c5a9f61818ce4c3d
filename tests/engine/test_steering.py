import json
import threading
from collections import Counter

import numpy as np
import pytest
import torch
from llguidance import LLMatcher, LLParserLimits
from tokenizers import Tokenizer
from transformers import RepetitionPenaltyLogitsProcessor

from breakeven_engine import guides
from breakeven_engine.messages import UseTokenizer
from tests.engine.driver import Driver, tokens

END = 257
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 9}, "days": {"enum": [1, 22, 333]}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
GRAMMAR = LLMatcher.grammar_from_json_schema(SCHEMA, {"whitespace_flexible": False})
RULES = [
    {"presence_penalty": 2},
    {"frequency_penalty": -0.4},
    {"repetition_penalty": 1.8},
    {"presence_penalty": -1, "frequency_penalty": 0.7, "repetition_penalty": 0.8},
    {"frequency_penalty": 1.5, "bias": {65: 6, 66: 4}},
    {"bias": {67: 2.5}},
    {},
]


def guided_driver(model, **settings):
    driver = Driver(model, **settings)
    driver.engine.guides.prepare(UseTokenizer((model / "tokenizer.json").read_text(), 272, [END]))
    return driver


def submit_guided(driver, seed, grammar=GRAMMAR):
    rules = {"stop_tokens": frozenset([END]), "temperature": 1, "top_k": 50, "seed": seed}
    return driver.submit(tokens(20, seed), 200, grammar=grammar, **rules)


def submit_steered(driver, prompt, bias=None, **penalties):
    if bias:
        penalties["biased_tokens"] = np.array(list(bias), np.int64).tobytes()
        penalties["bias"] = np.array(list(bias.values()), np.float32).tobytes()
    return driver.submit(prompt, 40, **penalties)


def steered(logits, prompt, output, bias=None, **penalties):
    for token, amount in (bias or {}).items():
        logits[token] += amount
    repeat = RepetitionPenaltyLogitsProcessor(float(penalties.get("repetition_penalty", 1)))
    logits = repeat(torch.tensor([prompt + output]), logits[None])[0]
    for token, times in Counter(output).items():
        logits[token] -= penalties.get("presence_penalty", 0)
        logits[token] -= penalties.get("frequency_penalty", 0) * times
    return logits


@pytest.mark.parametrize("overlap", [False, True])
def test_penalties_and_bias_count_every_token_also_under_overlap_and_preemption(tiny, overlap):
    driver = Driver(tiny("llama"), overlap=overlap, kv_cache_tokens=256)
    replies = [submit_steered(driver, tokens(30, n), **rule) for n, rule in enumerate(RULES * 2)]
    driver.run()
    assert driver.engine.scheduler.preemptions
    for reply, rule in zip(replies, RULES * 2, strict=True):
        assert len(reply.tokens) == 40
        logits = driver.logits(reply.prompt, reply.tokens[:-1])[len(reply.prompt) - 1 :]
        for place, output in enumerate(reply.outputs):
            own = logits[place].log_softmax(-1)[output.token]
            assert abs(output.logprobs.chosen - own) < 2e-3
            scores = steered(logits[place].clone(), reply.prompt, reply.tokens[:place], **rule)
            assert scores.max() - scores[output.token] < 1e-3


@pytest.mark.parametrize("family", ["llama", "nemotron_h"])
@pytest.mark.parametrize("plain", [0, 8])
def test_a_grammar_gives_the_same_valid_reply_with_and_without_overlap(tiny, family, plain):
    results, tokenizer = [], Tokenizer.from_file(str(tiny(family) / "tokenizer.json"))
    for overlap in (False, True):
        driver = guided_driver(tiny(family), overlap=overlap, kv_cache_tokens=320)
        others = [driver.submit(tokens(10, 100 + n), 30) for n in range(plain)]
        replies = [submit_guided(driver, seed) for seed in range(5)]
        driver.run()
        for reply in replies:
            assert reply.tokens[-1] == END
            assert json.loads(tokenizer.decode(reply.tokens[:-1]))["days"] in (1, 22, 333)
        for other in others:
            driver.check(other)
        assert not driver.engine.guides and not driver.engine.state().load.used_blocks
        results.append([reply.tokens for reply in replies])
    assert results[0] == results[1]


@pytest.mark.parametrize("masks_before", [0, 3])
def test_a_mask_that_takes_for_ever_holds_up_only_its_own_request(tiny, monkeypatch, masks_before):
    driver, release, made = guided_driver(tiny("llama")), threading.Event(), []

    def slow_mask(matcher, real=guides._mask):
        if len(made) >= masks_before:
            release.wait()
        made.append(matcher)
        return real(matcher)

    monkeypatch.setattr(guides, "_mask", slow_mask)
    stuck, plain = submit_guided(driver, 0), driver.submit(tokens(20), 30)
    driver.run(steps=60)
    release.set()
    assert len(driver.check(plain).tokens) == 30 and len(stuck.tokens) <= masks_before
    driver.run()
    assert stuck.tokens[-1] == END


def test_a_grammar_that_fails_ends_its_request_with_the_cause(tiny):
    driver = guided_driver(tiny("llama"))
    broken, good = submit_guided(driver, 0, "start: missing"), submit_guided(driver, 1)
    driver.run()
    assert "missing" in broken.outputs[-1].error and good.tokens[-1] == END
    assert not driver.engine.guides


def test_no_reply_fails_for_what_earlier_ones_left_in_their_shared_lexer(tiny, monkeypatch):
    monkeypatch.setattr(guides, "_LIMITS", LLParserLimits(max_lexer_states=600))
    grammar = LLMatcher.grammar_from_regex("[a-f]{0,20}[a-c][a-f]{20}")
    driver, compiled = guided_driver(tiny("llama")), set()
    for seed in range(160):
        reply = submit_guided(driver, seed, grammar)
        driver.run()
        assert reply.tokens[-1] == END
        compiled |= set(driver.engine.guides._compiled.values())
        if len(compiled) == 3:
            return
    pytest.fail("the lexer never filled up")
