"""The decision's priced work on replays of a real trace, beside other policies.

    python -m benchmarks.decision conversation_trace.jsonl {live,restart}

The trace is the Mooncake conversation trace. Prices are those of an 8B model on an H100.
"""

import math
import sys
from pathlib import Path

import numpy as np

from breakeven_bench.traces import Trace
from breakeven_core.meter import RESTART_SECONDS
from breakeven_core.protocol import CacheLayout
from tests.support.replay import Replay
from tests.support.traffic import fresh_keys, served, sessions

HOUR, DAY = 3600, 86_400
TAXES = (0.003, 0.05, 0.15, 0.35)
BLOCK = 512


def repeated(trace, seconds, speed, reuse):
    """The trace over and over with new keys, at `speed(time)` times its own pace."""
    random, now = np.random.default_rng(0), 0.0
    while True:
        salt, last = fresh_keys(random, 1), 0.0
        for request in trace:
            now += (request.time - last) / speed(now)
            last = request.time
            if now >= seconds:
                return
            whole = request.keys[: request.prompt_tokens // BLOCK]
            keys = whole ^ salt if reuse(now) else fresh_keys(random, len(whole))
            yield now, served(keys, request.prompt_tokens, request.output_tokens)


def layout(tokens, block_size=BLOCK):
    return CacheLayout("", block_size, tokens // block_size)


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*names):
    row(*names)
    print("|---" * len(names) + "|")


def over(seconds, best):
    return f"{round(100 * (seconds / best - 1), 1) + 0:.1f}%"


def live(trace):
    def odd_hours(time):
        return time // HOUR % 2 == 0

    def replays():
        for name, tokens in (("4M", 4_000_000), ("30M", 30_000_000)):
            once = repeated(trace, trace[-1].time, lambda _: 1, lambda _: True)
            yield f"The trace, {name} tokens", Replay(once, layout(tokens))
        by_hour = repeated(trace, 8 * HOUR, lambda _: 1, odd_hours)
        yield "Reuse every other hour, 30M", Replay(by_hour, layout(30_000_000))
        chats = sessions(1, 8 * HOUR, lambda _: 2, odd_hours)
        yield "Chats every other hour, 4M", Replay(chats, layout(4_000_000, 64))

    header("Traffic", "Tax", "Auto", "Flips", "Auto, new", "On", "Off", "Off below 15%")
    for name, replay in replays():
        for tax in TAXES:
            best, auto = replay.best_in_hindsight(tax), replay.auto(tax)
            others = (
                replay.auto(tax, new=True),
                replay.fixed(tax, True),
                replay.fixed(tax, False),
                replay.off_below(tax, 0.15),
            )
            excess = (over(outcome.seconds, best) for outcome in others)
            row(name, f"{100 * tax:g}%", over(auto.seconds, best), auto.flips, *excess)


def restart(trace):
    def daylight(time):
        return (1 - math.cos(2 * math.pi * time / DAY)) / 2

    header("Reuse", "Tax", "Auto", "Flips", "On", "Off", "p95 TTFT: Auto / on / off")
    # The last tax of each is the hardest, at which on and off tie over a day.
    patterns = (
        ("By day", lambda time: daylight(time) > 0.3, (*TAXES, 0.23)),
        ("By night", lambda time: daylight(time) < 0.7, (*TAXES, 0.09)),
    )
    for name, reuse, taxes in patterns:
        requests = repeated(trace, 7 * DAY, lambda time: 0.05 + 0.45 * daylight(time), reuse)
        week = Replay(
            requests,
            layout(30_000_000),
            engines=3,
            restart_seconds=RESTART_SECONDS,
            step_seconds=30,
        )
        for tax in taxes:
            outcomes = week.auto(tax, new=True), week.fixed(tax, True), week.fixed(tax, False)
            best = min(outcome.seconds for outcome in outcomes[1:])
            auto, on, off = (over(outcome.seconds, best) for outcome in outcomes)
            ttfts = " / ".join(f"{outcome.ttft_p95:.1f}" for outcome in outcomes)
            row(name, f"{100 * tax:g}%", auto, outcomes[0].flips, on, off, f"{ttfts} s")


if __name__ == "__main__":
    {"live": live, "restart": restart}[sys.argv[2]](list(Trace([Path(sys.argv[1])])))
