"""Sampling for requests that change their logits: penalties, `logit_bias` and grammar masks.

The counts of tokens seen stay on the device and are updated there. So penalties are right also
when a step is launched before the host has seen the last one's tokens.
"""

import numpy as np
import torch
from torch import Tensor

from breakeven_core.hashing import as_tokens
from breakeven_engine.kernels import Kernels
from breakeven_engine.messages import Sampling
from breakeven_engine.runner.sampling import sample
from breakeven_engine.runner.transfer import to_device
from breakeven_engine.sequence import NO_SLOT, Chunk, Sequence

_BANNED = -1e30  # the top-k kernel would make a NaN of −∞
# A count is 1 for a token of the prompt, plus this for each time that the reply has it.
_IN_REPLY = 2


def steers(sequence: Sequence) -> bool:
    return sequence.guided or sequence.sampling.penalizes or bool(sequence.sampling.bias)


class Steering:
    def __init__(self, rows: int, vocab: int, device: torch.device, kernels: Kernels) -> None:
        self._device, self._kernels = device, kernels
        self._counts = torch.empty(rows, vocab, dtype=torch.int32, device=device)
        self._bits = 1 << torch.arange(8, dtype=torch.uint8, device=device)

    def sample(self, chunks: list[Chunk], logits: Tensor) -> Tensor:
        """`logits` is a float32 copy, which this changes."""
        sequences = [chunk.sequence for chunk in chunks]
        penalized = [i for i, each in enumerate(sequences) if each.sampling.penalizes]
        self._bias(sequences, logits)
        if penalized:
            places, rows = self._ints([penalized, [sequences[i].row for i in penalized]])
            logits[places] = self._penalize([sequences[i] for i in penalized], logits[places], rows)
        self._mask(sequences, logits)
        rules, positions = [each.sampling for each in sequences], [chunk.end for chunk in chunks]
        tokens = sample(logits, rules, positions, self._kernels)
        if penalized:
            self._counts[rows, tokens[places]] += _IN_REPLY
        return tokens

    def run_largest_step(self, logits: Tensor) -> None:
        """Takes as much working memory as `sample` can."""
        rule = Sampling(1, temperature=1, top_p=0.5, presence_penalty=1, repetition_penalty=2)
        mask = b"\xff" * -(-logits.shape[1] // 8)
        sequences = [
            Sequence(row, as_tokens([0]), 1, rule, row=row, mask=mask)
            for row in range(len(self._counts))
        ]
        chunks = [Chunk(sequence, 0, 1, True, NO_SLOT) for sequence in sequences]
        self.sample(chunks, logits[: len(chunks)].to(torch.float32, copy=True))

    def _bias(self, sequences: list[Sequence], logits: Tensor) -> None:
        biased = [(i, each.sampling) for i, each in enumerate(sequences) if each.sampling.bias]
        if not biased:
            return
        vocab = logits.shape[1]
        places = [np.frombuffer(rule.biased_tokens, np.int64) + i * vocab for i, rule in biased]
        amounts = np.concatenate([np.frombuffer(rule.bias, np.float32) for _, rule in biased])
        logits.view(-1).index_add_(
            0, to_device(np.concatenate(places), self._device), to_device(amounts, self._device)
        )

    def _penalize(self, sequences: list[Sequence], logits: Tensor, rows: Tensor) -> Tensor:
        for sequence in sequences:
            if not sequence.counted:
                self._count(sequence)
        rules = [each.sampling for each in sequences]
        amounts = [(r.repetition_penalty, r.frequency_penalty, r.presence_penalty) for r in rules]
        repetition, frequency, presence = to_device(np.array(amounts, np.float32), self._device).T
        counts = self._counts[rows]
        if any(rule.repetition_penalty != 1 for rule in rules):
            factors = torch.where(logits > 0, 1 / repetition[:, None], repetition[:, None])
            logits *= factors.masked_fill_(counts == 0, 1)
        if any(rule.frequency_penalty or rule.presence_penalty for rule in rules):
            times = counts.floor_divide_(_IN_REPLY).float()
            logits.addcmul_(times, frequency[:, None], value=-1)
            logits.addcmul_(times.clamp_(max=1), presence[:, None], value=-1)
        return logits

    def _count(self, sequence: Sequence) -> None:
        """When it gets a row. None of its tokens is on the way then."""
        tokens = np.array(sequence.tokens, np.int64)
        reply = tokens[sequence.prompt_tokens :]
        counts = _IN_REPLY * np.bincount(reply, minlength=self._counts.shape[1]).astype(np.int32)
        counts[tokens[: sequence.prompt_tokens]] |= 1
        self._counts[sequence.row] = to_device(counts, self._device)
        sequence.counted = True

    def _mask(self, sequences: list[Sequence], logits: Tensor) -> None:
        guided = {i: each.mask for i, each in enumerate(sequences) if each.mask}
        if not guided:
            return
        for sequence in sequences:
            sequence.mask = None
        masks = np.frombuffer(bytearray().join(guided.values()), np.uint8).reshape(len(guided), -1)
        allowed = (to_device(masks, self._device)[:, :, None] & self._bits).flatten(1)
        places = self._ints(list(guided))
        logits[places] = logits[places].masked_fill_(allowed[:, : logits.shape[1]] == 0, _BANNED)

    def _ints(self, values: list[int] | list[list[int]]) -> Tensor:
        return to_device(np.array(values, np.int64), self._device)
