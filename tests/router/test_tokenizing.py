import pytest

from breakeven_core.hashing import as_tokens, block_digests, block_keys, chain_start, root_digest
from breakeven_core.prompts import Prompt
from breakeven_core.protocol import CacheLayout
from breakeven_router.tokenizing import HashedPrompt


@pytest.mark.parametrize("block_size", [16, 48, 1088])
@pytest.mark.parametrize("salt", ["", "red"])
def test_remembered_runs_give_the_keys_of_the_whole_prompt(block_size, salt):
    layout, reply = CacheLayout("seed", block_size, 99), as_tokens([7] * 40)
    for length in (0, 15, 1023, 1024, 1025, 2176, 5000, 2048):
        tokens = as_tokens(range(length))
        digests = block_digests(tokens + reply[:-1], block_size, root_digest("seed", salt))
        hashed = HashedPrompt({}, Prompt(tokens), salt)
        assert list(hashed.keys(layout)) == block_keys(digests)[: length // block_size]
        assert list(hashed.keys_with_reply(layout, reply)) == block_keys(digests)


@pytest.mark.parametrize("length", [32, 40, 3000])
def test_tenants_share_the_keys_of_a_pinned_prefix_and_no_others(length):
    tokens, reply = as_tokens(range(length)), as_tokens([7] * 40)
    pinned = block_keys(block_digests(tokens[:32], 16, root_digest("seed", "")))
    layout = CacheLayout("seed", 16, 99, pinned=((2, pinned[-1]),))
    red, blue = (
        list(HashedPrompt({}, Prompt(tokens), salt).keys_with_reply(layout, reply))
        for salt in ("red", "blue")
    )
    _, parent = chain_start(tokens, layout, "red")
    assert red == pinned + block_keys(block_digests(tokens + reply[:-1], 16, parent, 2))
    assert set(red) & set(blue) == set(pinned)
