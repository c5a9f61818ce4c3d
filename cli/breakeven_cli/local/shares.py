"""How the engines on one machine divide its CPUs and GPUs."""

import os
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass

from breakeven_engine.limits import cpu_limit


@dataclass(frozen=True, slots=True)
class Share:
    threads: int | None = None
    """None leaves the choice to the engine."""
    gpu: str | None = None
    """A value for CUDA_VISIBLE_DEVICES."""
    engines_on_gpu: int = 1


def divide(wants_gpu: Sequence[bool], cpus: int, gpus: Sequence[str]) -> list[Share]:
    """One share for each engine. GPUs are dealt in turn, so a model's replicas spread."""
    on_gpus = sum(wants_gpu) if gpus else 0
    dealt = [gpus[turn % len(gpus)] for turn in range(on_gpus)]
    turns = iter(dealt)
    # An engine on a GPU keeps about one CPU busy.
    threads = max((cpus - on_gpus) // max(len(wants_gpu) - on_gpus, 1), 1)
    shares = []
    for wanted in wants_gpu:
        if wanted and gpus:
            gpu = next(turns)
            shares.append(Share(gpu=gpu, engines_on_gpu=dealt.count(gpu)))
        else:
            shares.append(Share(threads if len(wants_gpu) > 1 else None, None if wanted else ""))
    return shares


def share_machine(wants_gpu: Sequence[bool]) -> list[Share]:
    return divide(wants_gpu, cpu_limit(), _visible_gpus())


def _visible_gpus() -> list[str]:
    try:
        listing = subprocess.run(
            ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"],
            capture_output=True,
            text=True,
            timeout=30,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return []
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = listing.stdout.split() if chosen is None else chosen.replace(",", " ").split()
    return [name for name in names if name != "-1"]
