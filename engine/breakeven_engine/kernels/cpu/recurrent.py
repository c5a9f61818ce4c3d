"""The short convolution and the state scan of Mamba-2 and gated delta net layers."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad, silu, softplus

from breakeven_engine.kernels.inputs import CONV_HISTORY, Batch, Recurrence

_CHUNK = 64


class _States:
    """One layer's part of the state slots, as [slots, rows, floats]."""

    def __init__(self, batch: Batch, first_row: int, rows: int) -> None:
        self._memory = batch.memory
        self._rows = torch.arange(first_row, first_row + rows)

    def read(self, slots: Tensor) -> Tensor:
        stored = self._memory.states[self._locate(slots.clamp(min=0))]
        return stored.masked_fill_(slots[:, None, None] < 0, 0)

    def write(self, slots: Tensor, states: Tensor) -> None:
        rows = self._locate(slots)
        self._memory.states[rows] = states.reshape(*rows.shape, -1)

    def _locate(self, slots: Tensor) -> Tensor:
        per_page = self._memory.geometry.rows_per_page
        pages = self._memory.slot_table[slots[:, None], self._rows // per_page]
        return pages.long() * per_page + self._rows % per_page


def _decodes(batch: Batch) -> tuple[int, Tensor, Tensor]:
    live = batch.decodes[batch.decodes[:, 1] > 0]
    return len(live), live[:, 2], live[:, 3]


def _prefills(batch: Batch) -> Iterator[tuple[int, int, Tensor, Tensor]]:
    for index, (_, first, count, _, _, saves) in enumerate(batch.prefills.tolist()):
        if count:
            yield first, count, batch.prefills[index, 4:5], batch.saves[index, :saves]


def convolve(x: Tensor, weight: Tensor, bias: Tensor, batch: Batch, first_row: int) -> Tensor:
    """SiLU of a causal convolution of [tokens, channels], with `weight` as [4, channels]."""
    channels, floats = x.shape[1], batch.memory.geometry.state_row_floats
    padding = -channels % floats
    states = _States(batch, first_row, CONV_HISTORY * (channels + padding) // floats)
    out = torch.empty(x.shape, dtype=x.dtype)

    def extend(sources: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
        history = states.read(sources).view(len(sources), CONV_HISTORY, -1)[..., :channels]
        seen = torch.cat((history, new), dim=1)
        total = bias + weight[0] * seen[:, : new.shape[1]]
        for tap in range(1, CONV_HISTORY + 1):
            total.addcmul_(weight[tap], seen[:, tap : tap + new.shape[1]])
        return silu(total, inplace=True), seen

    count, sources, targets = _decodes(batch)
    if count:
        out[:count, None], seen = extend(sources, x[:count, None])
        states.write(targets, pad(seen[:, 1:], (0, padding)))
    for first, count, source, saves in _prefills(batch):
        out[None, first : first + count], seen = extend(source, x[None, first : first + count])
        windows = seen[0, saves[:, :1] + torch.arange(CONV_HISTORY)]
        states.write(saves[:, 1], pad(windows, (0, padding)))
    return out


def scan(
    q: Tensor, k: Tensor, v: Tensor, dt: Tensor, beta: Tensor | None, rule: Recurrence, batch: Batch
) -> Tensor:
    """Runs `rule` over each sequence; the gated delta rule if there is a `beta` (as logits).

    `q` and `k` are [tokens, groups, key], `v` is [tokens, heads, value], the rest [tokens, heads].
    """
    _, heads, width = v.shape
    states = _States(batch, rule.first_row, heads * width)
    out = torch.empty(v.shape, dtype=v.dtype)
    step = softplus(dt.float() + rule.step_bias).clamp_(*rule.step_limits)
    q, k = q.float(), k.float()
    if beta is None:
        strength = step
    else:
        strength = beta.float().sigmoid()
        q, k = (x * ((x * x).sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
        q = q * q.shape[-1] ** -0.5
    q, k = (x.repeat_interleave(heads // x.shape[1], dim=1) for x in (q, k))
    inputs = q, k, v.float(), (step * rule.decay)[..., None], strength[..., None]

    count, sources, targets = _decodes(batch)
    if count:
        state = states.read(sources).unflatten(1, (heads, width))
        y, state = _advance(state, beta is not None, *(x[:count, :, None] for x in inputs))
        out[:count] = y[:, :, 0]
        states.write(targets, state)
    for first, _, source, saves in _prefills(batch):
        state = states.read(source).view(heads, width, -1)
        done = first
        for consumed, slot in saves.tolist():
            while done < first + consumed:
                part = slice(done, done := min(done + _CHUNK, first + consumed))
                y, state = _advance(
                    state, beta is not None, *(x[part].transpose(0, 1) for x in inputs)
                )
                out[part] = y.transpose(0, 1)
            states.write(torch.tensor([slot]), state)
    return out if rule.skip is None else out.addcmul_(v, rule.skip[:, None].to(v.dtype))


def _advance(
    state: Tensor, delta: bool, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, strength: Tensor
) -> tuple[Tensor, Tensor]:
    """Many tokens at once, in matrix form. Inputs are [..., tokens, channels]."""
    total = log_decay.cumsum(-2)
    fade = (total - total.mT).clamp_(max=0).exp_().tril_()
    if delta:
        surprise = strength * (v - total.exp() * (k @ state.mT))
        overlap = strength * (k @ k.mT) * fade
        u = torch.linalg.solve_triangular(overlap, surprise, upper=False, unitriangular=True)
    else:
        u = strength * v
    y = total.exp() * (q @ state.mT) + ((q @ k.mT) * fade) @ u
    last = total[..., -1:, :]
    return y, (state * last.exp()).add_((u * (last - total).exp()).mT @ k)
