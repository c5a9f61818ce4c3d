"""The eviction policy's hit rate beside plain LRU's, at several cache sizes.

    python -m benchmarks.eviction conversation_trace.jsonl gpt-4o-airline.json

It replays through the shadow cache, which shares the engine's policy. Hybrid rows have
Nemotron-H-8B's shape, where a checkpoint takes the memory of 6,208 tokens.
"""

import json
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.routing import trace
from breakeven_core.hashing import as_tokens, block_digests, block_keys
from breakeven_core.protocol import CacheLayout
from breakeven_core.shadow import KEY, ShadowCache

BLOCK = 64
CHECKPOINT_BLOCKS = 97
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Prompt(NamedTuple):
    time: float
    keys: bytes
    """With those of its reply."""
    tokens: int


def fresh(random, blocks):
    return (random.integers(1 << 63, size=int(blocks), dtype=KEY) << 1).tobytes()


def prompt(time, keys):
    return Prompt(time, keys, len(keys) // KEY.itemsize * BLOCK + 1)


def mooncake(path):
    random, known = np.random.default_rng(0), {}
    for line in trace.read(path):
        for number in line.hash_ids:
            if number not in known:
                known[number] = fresh(random, trace.TRACE_BLOCK // BLOCK)
        keys = b"".join(map(known.__getitem__, line.hash_ids))
        keys = keys[: line.input_length // BLOCK * KEY.itemsize]
        yield Prompt(
            line.timestamp, keys + fresh(random, line.output_length // BLOCK), line.input_length
        )


def tau_bench(path):
    """About 25 conversations are open at once."""
    from tokenizers import Tokenizer

    random, tokenizer = np.random.default_rng(0), Tokenizer.from_pretrained(TOKENIZER)
    for start, conversation in enumerate(json.loads(path.read_text())):
        messages, tokens, time = conversation["traj"], as_tokens(), start
        for message, text in zip(
            messages, tokenizer.encode_batch_fast(list(map(json.dumps, messages))), strict=True
        ):
            asked = len(tokens)
            tokens.extend(text.ids)
            if message["role"] == "assistant":
                keys = np.array(block_keys(block_digests(tokens, BLOCK, b"")), KEY)
                yield Prompt(time := time + random.exponential(2), keys.tobytes(), asked)


def scan(count, start, end, blocks=128):
    """Prompts that are never sent again."""
    random = np.random.default_rng(count)
    return [prompt(time, fresh(random, blocks)) for time in random.uniform(start, end, count)]


def documents(count, end, shift=False):
    """Questions on 200 documents of Zipf popularity. With `shift`, all are replaced every 500."""
    random = np.random.default_rng(1)
    popularity = 1 / np.arange(1, 201) ** 0.8
    for number, chosen in enumerate(random.choice(200, count, p=popularity / popularity.sum())):
        if not number or (shift and number % 500 == 0):
            texts = [fresh(random, random.integers(32, 224)) for _ in popularity]
        yield prompt(number * end / count, texts[chosen] + fresh(random, 2))


def pairs(count, start, end):
    """Each prompt comes exactly twice: the worst case for keeping what has repeated."""
    random = np.random.default_rng(2)
    for time in random.uniform(start, end, count):
        keys = fresh(random, 128)
        yield prompt(time, keys)
        yield prompt(time + random.exponential(40 * (end - start) / count), keys + fresh(random, 2))


def workloads(conversation_trace, airline):
    """Each with the dense cache sizes to try, in tokens, and how many times more a hybrid gets."""
    agents = list(tau_bench(airline))
    sizes = (125_000, 250_000, 500_000, 1_000_000, 2_000_000)
    yield (
        "Mooncake",
        list(mooncake(conversation_trace)),
        (500_000, 1_500_000, 3_000_000, 10_000_000, 30_000_000),
        2,
    )
    yield "tau-bench", agents, (12_000, 25_000, 50_000, 100_000, 200_000), 8
    yield (
        "tau-bench and a scan",
        agents + scan(1200, 0, 225),
        (50_000, 100_000, 200_000, 400_000, 800_000),
        4,
    )
    yield "Documents", list(documents(4000, 1)), sizes, 2
    yield "Documents and a scan", [*documents(3000, 1), *scan(3000, 0, 1)], sizes, 2
    yield "Documents and a burst", [*documents(4000, 1), *scan(1000, 0.5, 0.6)], sizes, 2
    yield "Documents that change", list(documents(4000, 1, shift=True)), sizes, 2
    yield "Pairs", list(pairs(2000, 0, 1)), sizes, 2
    yield (
        "A scan, then pairs",
        [*documents(1500, 1), *scan(1500, 0, 1), *pairs(1500, 1, 2)],
        sizes,
        2,
    )


def hit_rate(prompts, tokens, checkpoint_blocks, *, plain_lru):
    cache = ShadowCache(
        CacheLayout("", BLOCK, tokens // BLOCK, checkpoint_blocks, plain_lru=plain_lru)
    )
    hit = sum(cache.serve(each.keys, each.tokens).tokens for each in prompts)
    return 100 * hit / sum(each.tokens for each in prompts)


def main(conversation_trace, airline):
    print(
        "| Traffic | Model | Cache, in tokens: LRU's hit rate → ours | | | | |\n" + "|---" * 7 + "|"
    )
    for name, prompts, sizes, hybrid_scale in workloads(conversation_trace, airline):
        prompts.sort()
        for model, checkpoint, scale in (
            ("dense", 0, 1),
            ("hybrid", CHECKPOINT_BLOCKS, hybrid_scale),
        ):
            cells = []
            for tokens in (size * scale for size in sizes):
                lru, ours = (
                    hit_rate(prompts, tokens, checkpoint, plain_lru=plain)
                    for plain in (True, False)
                )
                cells.append(f"{tokens / 1e6:g}M: {lru:.1f} → {ours:.1f}")
            print(f"| {name} | {model} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
