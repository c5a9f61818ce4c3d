"""Logits → tokens and logprobs, without a wait for the device."""

import math
from collections.abc import Sequence as Rows

import numpy as np
import torch
from torch import Tensor

from breakeven_engine.kernels import Kernels
from breakeven_engine.messages import Logprobs, Sampling
from breakeven_engine.runner.transfer import to_device, to_host


def sample(logits: Tensor, rules: Rows[Sampling], positions: Rows[int], kernels: Kernels) -> Tensor:
    if not any(rule.temperature for rule in rules):
        return _best(logits)
    device, vocab = logits.device, logits.shape[1]

    def column(values: list[float] | list[int], kind: type[np.generic]) -> Tensor:
        return to_device(np.array(values, kind), device)

    temperatures = column([rule.temperature for rule in rules], np.float32)
    top_p = column([rule.top_p if rule.temperature else 1 for rule in rules], np.float32)
    top_k = column(
        [min(rule.top_k or vocab, vocab) if rule.temperature else vocab for rule in rules], np.int32
    )
    seeds = [
        hash((rule.seed, position)) & 0x7FFFFFFF  # tuples of ints hash alike in every process
        for rule, position in zip(rules, positions, strict=True)
    ]
    floors = kernels.floors(logits, temperatures, top_p, top_k)
    if any(rule.min_p for rule in rules):
        gaps = [
            rule.temperature * math.log(rule.min_p) if rule.min_p else -math.inf for rule in rules
        ]
        floors = floors.maximum(logits.amax(-1) + column(gaps, np.float32))
    return _best(kernels.perturb(logits, temperatures, floors, column(seeds, np.int32)))


def _best(scores: Tensor) -> Tensor:
    """numpy's argmax is twenty times as fast as torch's on a CPU."""
    return (
        scores.argmax(-1) if scores.is_cuda else torch.from_numpy(scores.float().numpy().argmax(-1))
    )


class PendingLogprobs:
    """Of the model's own distribution, before anything that a request changes."""

    def __init__(self, logits: Tensor, tokens: Tensor, alternatives: int) -> None:
        logprobs = logits.log_softmax(-1, dtype=torch.float32)
        top = logprobs.topk(min(alternatives, logits.shape[1]))
        chosen = logprobs.gather(1, tokens[:, None].long())[:, 0]
        self._parts = [to_host(part) for part in (chosen, top.indices, top.values)]

    def read(self) -> list[Logprobs]:
        return [
            Logprobs(chosen, list(zip(ids, values, strict=True)))
            for chosen, ids, values in zip(*(part.tolist() for part in self._parts), strict=True)
        ]
