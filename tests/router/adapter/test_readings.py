import dataclasses
import random

import pytest

from breakeven_core.protocol import Receipt
from breakeven_router.adapter.pricing import Pricing
from breakeven_router.adapter.readings import Figures, read_metrics, state_blocks


@pytest.mark.parametrize(
    ("mamba", "attention", "blocks"), [(24, 4, 6), (23, 6, 4), (13, 12, 1), (2, 8, 1), (8, 0, 1)]
)
def test_a_checkpoint_takes_a_block_for_each_group_of_state_layers(mamba, attention, blocks):
    assert state_blocks(["mamba"] * mamba + ["full_attention"] * attention + ["mlp"] * 9) == blocks


def test_a_finer_match_unit_is_the_block_of_the_layout():
    labels = 'block_size="1088",prefix_match_unit="16",num_gpu_blocks="11",mamba_block_size="16"'
    layout = read_metrics(f"vllm:cache_config_info{{{labels}}} 1.0").layout("seed", 6)
    assert (layout.block_size, layout.capacity_blocks, layout.checkpoint_blocks) == (16, 680, 408)


def test_prices_are_learnt_from_busy_time():
    pricing, figures, busy, draw = Pricing(), Figures(), 0.0, random.Random(0)
    for _ in range(200):
        requests, steps = draw.randrange(1, 30), draw.randrange(50, 400)
        pricing.count(Receipt(1000, 0, b"", output_tokens=100))
        figures = dataclasses.replace(
            figures,
            steps=figures.steps + steps,
            prompt_tokens=figures.prompt_tokens + 1000 * requests,
            output_tokens=figures.output_tokens + steps * draw.randrange(1, 16),
        )
        busy += steps * 0.02 + requests * 0.3
        pricing.read(figures, busy, idle=True)
    assert pricing.cost.prefill(0, 1000) == pytest.approx(0.3, rel=0.02)
    assert pricing.cost.decode(1000, 100, batch=1) == pytest.approx(2, rel=0.02)
