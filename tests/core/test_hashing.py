from hypothesis import given, settings
from hypothesis import strategies as st

from breakeven_core.hashing import as_tokens, block_digests, block_keys, checkpoint_key, root_digest

ROOT = root_digest("model", "")
ids = st.lists(st.integers(0, 3), max_size=24)


@settings(derandomize=True, deadline=None)
@given(ids, ids, st.integers(1, 4))
def test_two_blocks_match_only_if_all_tokens_up_to_their_end_do(one, other, size):
    digests = [block_digests(as_tokens(tokens), size, ROOT) for tokens in (one, other)]
    assert len(digests[0]) == len(one) // size
    for i, left in enumerate(digests[0], 1):
        for j, right in enumerate(digests[1], 1):
            assert (left == right) == (one[: i * size] == other[: j * size])


@settings(derandomize=True, deadline=None)
@given(ids, st.integers(1, 4))
def test_hashing_can_go_on_from_any_block(tokens, size):
    whole = block_digests(as_tokens(tokens), size, ROOT)
    for first, parent in enumerate([ROOT, *whole]):
        assert block_digests(as_tokens(tokens), size, parent, first) == whole[first:]


def test_seed_and_salt_cannot_stand_in_for_each_other():
    pairs = [("ab", ""), ("a", "b"), ("", "ab"), ("ab", "c")]
    assert len({root_digest(*pair) for pair in pairs}) == len(pairs)


def test_a_checkpoint_never_has_the_key_of_a_block():
    keys = block_keys(block_digests(as_tokens(range(1000)), 1, ROOT))
    assert len({*keys, *map(checkpoint_key, keys)}) == 2000
    assert all(0 <= checkpoint_key(key) < 1 << 64 for key in keys)
