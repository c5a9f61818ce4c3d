import pytest

from breakeven_core.hashing import checkpoint_key
from breakeven_core.reuse import planned_checkpoints, resumable_blocks, reusable_blocks


@pytest.mark.parametrize(
    ("tokens", "blocks"), [(1, 0), (15, 0), (16, 0), (17, 1), (32, 1), (33, 2)]
)
def test_the_last_prompt_token_always_runs(tokens, blocks):
    assert reusable_blocks(tokens, 16) == blocks


@pytest.mark.parametrize(("matched", "resumed"), [(0, 0), (1, 0), (2, 2), (3, 2), (4, 4)])
def test_a_hybrid_resumes_at_the_deepest_checkpoint_with_kv_below_it(matched, resumed):
    states = {checkpoint_key(20), checkpoint_key(40)}
    assert resumable_blocks([10, 20, 30, 40], matched, states) == resumed


def test_checkpoints_go_at_the_branch_the_resume_points_and_the_end():
    assert planned_checkpoints(165, (40, 150), 16, matched=5, resumed=0) == [2, 5, 9, 10]


def test_no_checkpoint_is_planned_where_the_prefill_does_not_pass():
    assert planned_checkpoints(160, (40, 160), 16, matched=5, resumed=5) == [9]
    assert planned_checkpoints(10, (4,), 16, matched=0, resumed=0) == []
