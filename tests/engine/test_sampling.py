import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from breakeven_core.hashing import as_tokens
from breakeven_engine.kernels import Kernels
from breakeven_engine.kernels.gpu import TritonKernels
from breakeven_engine.messages import Sampling
from breakeven_engine.runner.sampling import sample
from breakeven_engine.runner.steering import Steering
from breakeven_engine.sequence import NO_SLOT, Chunk, Sequence

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LOGITS = torch.randn(1, 40, generator=torch.Generator().manual_seed(0)) * 2 - 3
RULES = [(1, 1, 0), (0.5, 1, 0), (1.5, 0.7, 0), (1, 1, 5), (0.8, 0.9, 6), (1, 0, 0), (1, 1, 1)]


def expected_shares(temperature, top_p, top_k):
    scores = TemperatureLogitsWarper(float(temperature))(None, LOGITS)
    scores = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 99)(None, scores))
    return scores.softmax(-1)[0]


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("varying", ["seed", "position"])
def test_samples_follow_the_distribution_that_transformers_gives(rule, varying):
    draws = range(20_000)
    rules = [Sampling(1, *rule, seed=draw * (varying == "seed")) for draw in draws]
    positions = [draw * (varying == "position") for draw in draws]
    tokens = sample(LOGITS.expand(len(draws), -1), rules, positions, Kernels())
    shares, expected = tokens.bincount(minlength=40) / len(draws), expected_shares(*rule)
    assert shares[expected == 0].sum() == 0
    assert (shares - expected).abs().max() < 0.012


@pytest.mark.parametrize("min_p", [0.05, 0.4, 1.0])
def test_min_p_keeps_the_tokens_that_transformers_keeps(min_p):
    rules = [Sampling(1, 1.5, seed=draw, min_p=min_p) for draw in range(3000)]
    tokens = sample(LOGITS.expand(len(rules), -1), rules, [0] * len(rules), Kernels())
    kept = MinPLogitsWarper(min_p)(None, LOGITS / 1.5)[0].isfinite()
    assert (tokens.bincount(minlength=40) > 0).equal(kept)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_seed_gives_the_same_token_in_any_batch_and_through_either_twin():
    rules = [Sampling(1, *rule, seed=seed) for seed, rule in enumerate([*RULES, (0, 0.5, 3)])]
    alone = [sample(LOGITS, [rule], [7], Kernels()).item() for rule in rules]
    logits, positions = LOGITS.repeat(len(rules), 1), [7] * len(rules)
    assert sample(logits, rules, positions, Kernels()).tolist() == alone
    assert sample(logits.to(DEVICE), rules, positions, TritonKernels()).tolist() == alone
    assert alone[-1] == LOGITS.argmax()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kernels", [Kernels, TritonKernels])
def test_neither_twin_samples_a_token_that_a_mask_bans(kernels):
    device = torch.device("cpu" if kernels is Kernels else DEVICE)
    steering, mask = Steering(len(RULES), 40, device, kernels()), bytes([0, 0b110, 0, 0, 0])
    logits = LOGITS.repeat(len(RULES), 1).to(device)
    steering.run_largest_step(logits)
    rules = [Sampling(1, *rule, seed=n, presence_penalty=1) for n, rule in enumerate(RULES)]
    sequences = [Sequence(n, as_tokens([0]), 1, r, row=n, mask=mask) for n, r in enumerate(rules)]
    chunks = [Chunk(sequence, 0, 1, True, NO_SLOT) for sequence in sequences]
    assert set(steering.sample(chunks, logits).tolist()) <= {9, 10}
