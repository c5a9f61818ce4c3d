"""The soak: a dense and a hybrid model are served side by side, each under random faults.

python -m benchmarks.faults [MINUTES] [SEED]
"""

import asyncio
import sys
import tempfile
from pathlib import Path

from tests.support.faults.run import FaultRun
from tests.support.models import tiny_model

FAMILIES = "llama", "nemotron_h"


async def soak(family, folder, minutes, seed):
    model = tiny_model(family, folder / "model")
    run = FaultRun(model, folder, seed, clients=8, think_seconds=1.5)
    return await run.run(seconds=minutes * 60, pause_seconds=20)


def report(family, figures):
    state = figures.first_engine
    print(f"{family}: {figures.outcomes.total()} requests: {dict(figures.outcomes)}")
    print(f"  faults: {dict(figures.faults)}")
    print(f"  tokens: {dict(figures.tokens)}")
    hits = {tier["name"]: tier["hit_tokens"] for tier in state["tiers"]}
    print(f"  first engine: {state['counters']['preemptions']} preemptions, tier hits {hits}")
    print("  seconds, then MiB of that engine's server, its worker, and the first router:")
    for tenth in range(11):
        print("   ", *figures.memory[(len(figures.memory) - 1) * tenth // 10])
    print(
        f"  {len(figures.wrong)} wrong, {figures.outcomes['hung']} hung, {len(figures.leaks)} leaks"
    )
    for problem in (*figures.wrong, *figures.leaks):
        print("   ", problem)
    return not (figures.wrong or figures.leaks or figures.outcomes["hung"])


async def main(minutes=20, seed=0):
    logs = Path(tempfile.mkdtemp(prefix="breakeven-faults-"))
    print(f"logs are in {logs}", flush=True)
    runs = [soak(name, logs / name, minutes, seed + n) for n, name in enumerate(FAMILIES)]
    passed = list(map(report, FAMILIES, await asyncio.gather(*runs)))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(asyncio.run(main(*map(int, sys.argv[1:]))))
