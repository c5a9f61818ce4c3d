"""Logits → tokens and logprobs, without a wait for the device."""

from collections.abc import Sequence as Rows

import numpy as np
import torch
from torch import Tensor

from breakeven_engine.kernels import Kernels
from breakeven_engine.messages import Logprobs, Sampling
from breakeven_engine.runner.transfer import to_device, to_host


def sample(logits: Tensor, rules: Rows[Sampling], positions: Rows[int], kernels: Kernels) -> Tensor:
    if not any(rule.temperature for rule in rules):
        return logits.argmax(-1)
    device, vocab = logits.device, logits.shape[1]
    settings = [(rule.temperature, rule.top_p, min(rule.top_k or vocab, vocab)) for rule in rules]
    temperatures, top_p, top_k = (
        to_device(np.ascontiguousarray(column), device) for column in np.float32(settings).T
    )
    floors = torch.full_like(temperatures, -torch.inf)
    cut = [i for i, rule in enumerate(rules) if rule.temperature and (rule.top_p < 1 or rule.top_k)]
    if cut:
        rows = to_device(np.array(cut), device)
        floors[rows] = _floors(logits[rows], temperatures[rows], top_p[rows], top_k[rows])
    seeds = [
        hash((rule.seed, position)) & 0x7FFFFFFF  # tuples of ints hash alike in every process
        for rule, position in zip(rules, positions, strict=True)
    ]
    scores = kernels.perturb(logits, temperatures, floors, to_device(np.int32(seeds), device))
    return scores.argmax(-1)


def _floors(logits: Tensor, temperatures: Tensor, top_p: Tensor, top_k: Tensor) -> Tensor:
    """The lowest logit that survives top-k and then top-p."""
    if logits.is_cuda:
        ranked = logits.sort(descending=True).values.float()
    else:  # numpy's sort is vectorised, and twenty times as fast
        ranked = torch.from_numpy(np.sort(logits.float().neg().numpy())).neg_()
    allowed = torch.arange(logits.shape[1], device=logits.device) < top_k[:, None]
    weights = ((ranked - ranked[:, :1]) / temperatures[:, None]).exp_().mul_(allowed)
    reached = weights.cumsum_(-1)
    last = torch.searchsorted(reached, reached[:, -1:] * top_p[:, None])
    last = torch.where(top_p[:, None] < 1, last, logits.shape[1]).minimum(top_k[:, None].long() - 1)
    return ranked.gather(1, last)[:, 0]


class PendingLogprobs:
    """Of the model's own distribution, before temperature, top-k and top-p."""

    def __init__(self, logits: Tensor, tokens: Tensor, alternatives: int) -> None:
        logprobs = logits.log_softmax(-1, dtype=torch.float32)
        top = logprobs.topk(min(alternatives, logits.shape[1]))
        chosen = logprobs.gather(1, tokens[:, None])[:, 0]
        self._parts = [to_host(part) for part in (chosen, top.indices, top.values)]

    def read(self) -> list[Logprobs]:
        return [
            Logprobs(chosen, list(zip(ids, values, strict=True)))
            for chosen, ids, values in zip(*(part.tolist() for part in self._parts), strict=True)
        ]
