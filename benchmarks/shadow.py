"""The shadow hit rate while caching is off, beside what the same traffic hits with it on.

    python -m benchmarks.shadow

Two routers and the engines' real schedulers and caches run on a virtual clock.
"""

import time
from dataclasses import replace

from breakeven_core.protocol import CacheLayout
from breakeven_core.shadow_fleet import ShadowFleet
from tests.support.scripted_engine import COST
from tests.support.simulated_fleet import Chats, hit_rates
from tests.support.traffic import sessions

SHORT = Chats(count=600, per_second=0.8, seed=11)
LONG = Chats(300, 0.25, system_prompts=20, system_tokens=2000, reply_tokens=600, seed=12)
# Each engine's blocks: enough for all the traffic, and far too few.
CASES = (
    ("short", SHORT, 0, (200_000, 2000)),
    ("short", SHORT, 100, (800_000, 6000)),
    ("long", LONG, 0, (200_000, 4000)),
    ("long", LONG, 400, (2_000_000, 16_000)),
)


def accuracy():
    print("| Chats | Model | Cache | Engines | Real | Shadow | Error |\n" + "|---" * 7 + "|")
    for name, chats, checkpoint_blocks, capacities in CASES:
        for size, capacity in zip(("fits", "too small"), capacities, strict=True):
            for engines in (1, 2, 8):
                count = max(chats.count, chats.count * engines // 4)
                scaled = replace(chats, count=count, per_second=chats.per_second * engines)
                layout = CacheLayout("", 16, capacity, checkpoint_blocks)
                shadow, real = hit_rates(layout, engines, scaled)
                model = "hybrid" if checkpoint_blocks else "dense"
                figures = f"{real:.1%} | {shadow:.1%} | {100 * (shadow - real):+.1f}"
                print(f"| {name} | {model} | {size} | {engines} | {figures} |", flush=True)


def footprint():
    requests = list(sessions(0, 2000, lambda _: 30, lambda _: 0.7, block_size=16))
    print("\n| Engines | Tokens each | Time per request | Memory |\n" + "|---" * 4 + "|")
    for engines, tokens in ((1, 500_000), (8, 500_000), (64, 10_000_000)):
        shadow = ShadowFleet(CacheLayout("", 16, engines * tokens // 16), engines)
        start = time.process_time()
        for arrival, request in requests:
            shadow.serve(request, arrival * 8 / engines, COST)
        each = (time.process_time() - start) / len(requests)
        memory = shadow.memory_bytes / 2**20
        print(f"| {engines} | {tokens:,} | {each * 1e6:.0f} µs | {memory:.1f} MiB |")


if __name__ == "__main__":
    footprint()
    accuracy()
