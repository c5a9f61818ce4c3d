"""How the engines on one machine divide its CPUs and GPUs."""

import itertools
import os
import subprocess
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from breakeven_core.errors import ConfigError
from breakeven_core.resources import ServedModelSpec
from breakeven_engine.limits import cpu_limit


@dataclass(frozen=True, slots=True)
class Share:
    threads: int | None = None
    """None leaves the choice to the engine."""
    gpu: str | None = None
    """A value for CUDA_VISIBLE_DEVICES."""
    engines_on_gpu: int = 1


def divide(wanted_gpus: Sequence[int], cpus: int, gpus: Sequence[str]) -> list[Share]:
    """One share for each engine. GPUs are dealt in turn, so a model's replicas spread."""
    if gpus and (most := max(wanted_gpus, default=0)) > len(gpus):
        raise ConfigError(f"spec.gpus is {most}, but this machine has {len(gpus)}")
    turns = itertools.cycle(gpus)
    dealt = [list(itertools.islice(turns, wanted)) for wanted in wanted_gpus]
    engines_on = Counter(gpu for own in dealt for gpu in own)
    # An engine keeps about one CPU busy for each of its GPUs.
    threads = max((cpus - engines_on.total()) // max(dealt.count([]), 1), 1)
    return [
        Share(gpu=",".join(own), engines_on_gpu=max(engines_on[gpu] for gpu in own))
        if own
        else Share(threads if len(dealt) > 1 else None, None if wanted else "")
        for wanted, own in zip(wanted_gpus, dealt, strict=True)
    ]


def divide_models(
    specs: Sequence[ServedModelSpec], cpus: int, gpus: Sequence[str]
) -> list[list[Share]]:
    """Each model's shares. vLLM gets a spare one for its restarts, where there is room."""
    every = divide([spec.gpus for spec in specs for _ in range(spec.replicas)], cpus, gpus)
    used = {gpu for share in every for gpu in (share.gpu or "").split(",")}
    dealt, idle, models = iter(every), [gpu for gpu in gpus if gpu not in used], []
    for spec in specs:
        models.append(shares := list(itertools.islice(dealt, spec.replicas)))
        if spec.runtime != "VLLM" or not shares:
            continue
        # A restart moves an engine, so any of its GPUs may come to hold one more.
        crowd = max(share.engines_on_gpu for share in shares) + 1
        if not shares[0].gpu or crowd * spec.engine.gpu_memory_utilization < 1:
            shares.append(shares[0])
        elif len(idle) >= spec.gpus:
            shares.append(Share(gpu=",".join(idle[: spec.gpus])))
            del idle[: spec.gpus]
    return models


def share_machine(specs: Sequence[ServedModelSpec]) -> list[list[Share]]:
    return divide_models(specs, cpu_limit(), _visible_gpus())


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
