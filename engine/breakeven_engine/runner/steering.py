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
# A count is the times that the reply has a token, plus this if the prompt has it.
_IN_PROMPT = 0.5


def steers(sequence: Sequence) -> bool:
    return sequence.guided or sequence.sampling.penalizes or bool(sequence.sampling.bias)


class Steering:
    def __init__(self, rows: int, vocab: int, device: torch.device, kernels: Kernels) -> None:
        self._device, self._kernels = device, kernels
        self._counts = torch.empty(rows, vocab, dtype=torch.float32, device=device)
        bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
        self._bans_of_byte = to_device(np.where(bits, 0, _BANNED).astype(np.float32), device)

    def sample(self, chunks: list[Chunk], logits: Tensor) -> Tensor:
        """`logits` is a float32 copy, which this changes."""
        sequences = [chunk.sequence for chunk in chunks]
        penalized = [i for i, each in enumerate(sequences) if each.sampling.penalizes]
        self._bias(sequences, logits)
        if penalized:
            places, rows = self._ints([penalized, [sequences[i].row for i in penalized]])
            penalties = self._penalties([sequences[i] for i in penalized], logits, places, rows)
            logits.index_add_(0, places, penalties)
        self._mask(sequences, logits)
        rules, positions = [each.sampling for each in sequences], [chunk.end for chunk in chunks]
        tokens = sample(logits, rules, positions, self._kernels)
        if penalized:
            self._counts[rows, tokens[places]] += 1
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

    def _penalties(
        self, sequences: list[Sequence], logits: Tensor, places: Tensor, rows: Tensor
    ) -> Tensor:
        """What to add. On a CPU, arithmetic is several times as fast as `where` and comparisons."""
        for sequence in sequences:
            if not sequence.counted:
                self._count(sequence)
        rules = [each.sampling for each in sequences]
        amounts = [(r.repetition_penalty, r.frequency_penalty, r.presence_penalty) for r in rules]
        columns = to_device(np.array(amounts, np.float32), self._device).T[:, :, None]
        (repetition, frequency, presence), counts = columns, self._counts.index_select(0, rows)
        own = logits.index_select(0, places)
        out = own.clamp(min=0).mul_(1 / repetition - 1).addcmul_(own.clamp_(max=0), repetition - 1)
        out *= torch.div(counts, _IN_PROMPT, out=own).clamp_(max=1)
        if any(rule.frequency_penalty or rule.presence_penalty for rule in rules):
            out.addcmul_(counts.floor_(), frequency, value=-1)
            out.addcmul_(counts.clamp_(max=1), presence, value=-1)
        return out

    def _count(self, sequence: Sequence) -> None:
        """When it gets a row. None of its tokens is on the way then."""
        tokens = np.array(sequence.tokens, np.int64)
        reply = tokens[sequence.prompt_tokens :]
        counts = np.bincount(reply, minlength=self._counts.shape[1]).astype(np.float32)
        counts[tokens[: sequence.prompt_tokens]] += _IN_PROMPT  # once, however often it is there
        self._counts[sequence.row] = to_device(counts, self._device)
        sequence.counted = True

    def _mask(self, sequences: list[Sequence], logits: Tensor) -> None:
        guided = {i: each.mask for i, each in enumerate(sequences) if each.mask}
        if not guided:
            return
        for sequence in sequences:
            sequence.mask = None
        masks = np.frombuffer(bytearray().join(guided.values()), np.uint8).reshape(len(guided), -1)
        bans = torch.embedding(self._bans_of_byte, to_device(masks, self._device).int()).flatten(1)
        logits.index_add_(0, self._ints(list(guided)), bans[:, : logits.shape[1]])

    def _ints(self, values: list[int] | list[list[int]]) -> Tensor:
        return to_device(np.array(values, np.int64), self._device)
