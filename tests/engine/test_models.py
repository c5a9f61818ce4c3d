"""Every family gives transformers' tokens and logprobs, however its prompt was computed."""

import pytest
import torch
import transformers

from tests.engine.driver import TOLERANCE, Driver, tokens
from tests.support.models import FAMILIES, HYBRID, SMOLLM, randomize

BLOCK = 16


@pytest.fixture(params=[*FAMILIES, SMOLLM])
def model(request, tiny):
    return request.param if request.param == SMOLLM else tiny(request.param)


def test_cold_hit_batched_and_across_a_toggle(model):
    driver = Driver(model, max_num_batched_tokens=48)
    prompt = tokens(101)
    assert driver.checked(prompt).cached_tokens == 0
    assert driver.checked(prompt).cached_tokens == 96

    # Prefills of several lengths share steps with decodes, and caching flips under them.
    replies = [driver.submit(prompt + tokens(size, size), 12) for size in (1, 20, 70)]
    replies.append(driver.submit(tokens(1), 12))
    for enabled in (False, True):
        driver.run(steps=4)
        driver.engine.scheduler.set_caching(enabled)
    driver.run()
    assert [driver.check(reply).cached_tokens for reply in replies] == [96, 96, 96, 0]

    driver.engine.scheduler.set_caching(False)
    assert driver.checked(prompt).cached_tokens == 0


@pytest.mark.parametrize("caching", [True, False])
def test_preempted_requests_come_out_the_same(model, caching):
    driver = Driver(model, overlap=True)
    driver.engine.scheduler.set_caching(caching)
    pool = driver.engine.cache.pool
    pool.take_pages(pool.capacity - 3 * (2 + pool.state_pages) - 1)
    replies = [driver.submit(tokens(30, seed), 24) for seed in range(3)]
    driver.run()
    assert driver.engine.scheduler.preemptions > 0
    for reply in replies:
        driver.check(reply)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_long_prompt_is_right_cold_and_on_a_hit(tiny, family):
    driver = Driver(tiny(family), max_num_batched_tokens=700)
    prompt = tokens(2100)
    driver.checked(prompt)
    assert driver.checked(prompt + tokens(9)).cached_tokens == 2096


@pytest.mark.parametrize("family", ["llama", "nemotron_h"])
@pytest.mark.parametrize("length", [BLOCK - 1, BLOCK, BLOCK + 1, 2 * BLOCK])
def test_the_same_prompt_twice_around_a_block_boundary(tiny, family, length):
    driver = Driver(tiny(family))
    cold, warm = driver.checked(tokens(length)), driver.checked(tokens(length))
    assert (cold.cached_tokens, warm.cached_tokens) == (0, (length - 1) // BLOCK * BLOCK)


@pytest.mark.parametrize("family", ["llama", "nemotron_h"])
def test_sixteen_requests_at_once_compute_a_new_prefix_once(tiny, family):
    driver = Driver(tiny(family), max_num_batched_tokens=256)
    replies = [driver.submit(tokens(320) + tokens(40, seed), 3) for seed in range(1, 17)]
    driver.run()
    assert [driver.check(reply).cached_tokens for reply in replies] == [0] + [320] * 15


@pytest.mark.parametrize("family", ["llama", "nemotron_h"])
def test_only_the_same_tokens_after_the_same_prefix_and_salt_hit(tiny, family):
    driver = Driver(tiny(family))
    driver.checked(tokens(16, 1) + tokens(33), salt="a")
    assert driver.checked(tokens(16, 2) + tokens(33), salt="a").cached_tokens == 0
    assert driver.checked(tokens(16, 1) + tokens(33), salt="b").cached_tokens == 0
    assert driver.checked(tokens(16, 1) + tokens(33), salt="a").cached_tokens == 48


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
@pytest.mark.parametrize("steps", [2, 12], ids=["prefill", "decode"])
def test_a_retry_after_a_hang_up_is_right(tiny, family, steps):
    driver = Driver(tiny(family), max_num_batched_tokens=32, overlap=True)
    abandoned = driver.submit(tokens(150), 100)
    driver.run(steps)
    driver.engine.stop(abandoned.id)
    assert driver.run() <= 1
    assert driver.engine.state().load.used_blocks == 0
    driver.checked(tokens(150))


@pytest.mark.parametrize("family", ["llama", "granite"])
def test_a_prompt_scored_twice_gets_every_logprob(tiny, family):
    driver = Driver(tiny(family), max_num_batched_tokens=20)
    prompt = tokens(33)
    expected = driver.expected(prompt)[range(32), prompt[1:]].tolist()
    for _ in range(2):
        scores = driver.checked(prompt, 1, score_prompt=True).outputs[0].prompt_logprobs
        assert [score.chosen for score in scores] == pytest.approx(expected, abs=TOLERANCE)


def test_a_small_pool_never_mixes_up_requests(tiny):
    driver = Driver(tiny("nemotron_h"), kv_cache_tokens=640, overlap=True)
    replies = [driver.submit(tokens(48, seed % 3) + tokens(seed, seed), 30) for seed in range(24)]
    driver.run()
    assert any([driver.check(reply).cached_tokens for reply in replies])  # noqa: C419


@pytest.mark.parametrize("family", HYBRID)
def test_a_hybrid_prompt_branched_anywhere_hits_by_the_third_request(tiny, family):
    driver = Driver(tiny(family), max_num_batched_tokens=200)
    prompt = tokens(520)
    driver.checked(prompt, 2)
    for shared in (500, 300, 100, 32, 47, 48, 49, 64, 129):
        driver.checked([*prompt[:shared], 256, *tokens(20, shared)], 2)
        third = driver.checked([*prompt[:shared], 258, *tokens(20, shared)], 2)
        assert third.cached_tokens == shared // BLOCK * BLOCK


@pytest.mark.parametrize("family", HYBRID)
@pytest.mark.parametrize("overlap", [False, True])
def test_a_second_turn_hits_the_whole_history(tiny, family, overlap):
    driver = Driver(tiny(family), overlap=overlap)
    for seed, reply_tokens in enumerate((24, 25, 26, 41)):
        # A stop token, unlike a length limit, lets an overlapped step run past the end.
        unstopped = driver.generate(tokens(40, seed), reply_tokens, salt="rehearsal").tokens
        first = driver.checked(tokens(40, seed), 99, stop_tokens=frozenset(unstopped[-1:]))
        history = first.prompt + first.tokens
        second = driver.checked(history + tokens(10))
        assert second.cached_tokens == (len(history) - 1) // BLOCK * BLOCK


@pytest.mark.parametrize("family", HYBRID)
def test_the_comparison_notices_a_zeroed_checkpoint(tiny, family):
    driver = Driver(tiny(family))
    driver.checked(tokens(100))
    memory = driver.engine.runner.memory
    pages = memory.kv.view(-1, memory.geometry.page_elements)
    for checkpoint in driver.engine.cache.pool.checkpoints.values():
        pages[memory.slot_table[checkpoint.slot]] = 0
    reply = driver.generate(tokens(100) + tokens(30, 1))
    assert reply.cached_tokens == 96
    with pytest.raises(AssertionError):
        driver.check(reply)


def test_caching_adds_no_step_and_no_operation_to_a_decode(tiny):
    driver = Driver(tiny("nemotron_h"), max_num_batched_tokens=128)

    def work(caching):
        driver.engine.scheduler.set_caching(caching)
        reply = driver.submit(tokens(300), 22, resume_points=(50, 290))
        steps = 0
        while len(reply.outputs) < 2:
            steps += driver.run(steps=1)
        with torch.profiler.profile() as profile:
            steps += driver.run()
        launched = [event.name for event in profile.events() if not event.cpu_parent]
        return steps, [name for name in launched if name != "aten::view"]

    assert work(caching=True) == work(caching=False)


def test_the_text_model_inside_a_vision_checkpoint_loads(tiny, tmp_path):
    text = transformers.AutoConfig.from_pretrained(tiny("qwen3_5"))
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = transformers.Qwen3_5Config(text_config=text.to_dict(), vision_config=vision)
    whole = transformers.Qwen3_5ForConditionalGeneration(config)
    randomize(whole)
    whole.save_pretrained(tmp_path, max_shard_size="200KB")
    Driver(tmp_path).checked(tokens(50))


@pytest.mark.parametrize("family", ["llama", "nemotron_h", "qwen3_5", SMOLLM])
def test_decodes_that_read_a_shared_prefix_once_come_out_the_same(tiny, family):
    driver = Driver(family if family == SMOLLM else tiny(family), overlap=True)
    driver.engine.scheduler.least_shared_saving = 1
    prefixes = [tokens(400)] * 3 + [[]] + [tokens(300, 1)] * 2
    replies = [
        driver.submit(prefix + tokens(n + 2, n + 2), 10) for n, prefix in enumerate(prefixes)
    ]
    driver.run()
    assert [(2, 288), (3, 400)] in driver.groupings
    for reply in replies:
        driver.check(reply)


def test_two_hundred_requests_with_fp8_keys_each_equal_the_cold_one(tiny):
    driver = Driver(tiny("llama"), kv_cache_dtype="fp8")
    cold = driver.generate(tokens(70), 4)
    replies = [driver.submit(tokens(70), 4) for _ in range(200)]
    driver.run()
    assert driver.engine.runner.geometry.dtype.itemsize == 1
    for reply in replies:
        assert (reply.tokens, reply.cached_tokens) == (cold.tokens, 64)
        for ours, theirs in zip(reply.outputs, cold.outputs, strict=True):
            assert ours.logprobs.chosen == pytest.approx(theirs.logprobs.chosen, abs=TOLERANCE)


@pytest.mark.parametrize("kept", [20, 24, 25, 27])
def test_a_reply_cut_at_a_stop_string_still_leaves_its_checkpoint(tiny, kept):
    driver = Driver(tiny("nemotron_h"), overlap=True)
    first = driver.submit(tokens(40), 99, has_stop_strings=True)
    driver.run(steps=kept + 6)
    driver.engine.stop(first.id, kept)
    history = first.prompt + first.tokens[: kept - 3]  # the stop string is not sent back
    assert driver.checked(history + tokens(20)).cached_tokens == len(history) // BLOCK * BLOCK
