import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from breakeven_core.hashing import as_tokens, block_digests, block_keys, checkpoint_key, root_digest
from breakeven_core.protocol import CacheLayout
from breakeven_router.adapter.events import Cleared, GarbledBatch, Removed, Stored, read_batch
from breakeven_router.adapter.mirror import Mirror

ROOT = root_digest("seed", "salt")


def keys_of(tokens, size=2):
    return block_keys(block_digests(as_tokens(tokens), size, ROOT))


def stored(tokens, first=0, size=2, **fields):
    """The blocks of `tokens` from number `first` on. vLLM's name for one is its whole prefix."""
    names = [bytes(tokens[:end]) for end in range(size, len(tokens) + 1, size)]
    fields.setdefault("extra_keys", None if first else [[ROOT.hex()]])
    parent = names[first - 1] if first else None
    return Stored(names[first:], parent, tokens[first * size :], size, **fields)


def mirror(size=2):
    return Mirror(CacheLayout("seed", size, 100))


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.tuples(st.booleans(), st.lists(st.integers(0, 1), min_size=1, max_size=4))))
def test_a_key_is_held_for_as_long_as_vllm_has_a_copy_and_the_changes_add_up(steps):
    cache, copies, told = mirror(1), [], set()
    for adding, tokens in steps:
        if adding:
            assert not cache.apply([stored(tokens, size=1)])
            copies += [tokens[:end] for end in range(1, len(tokens) + 1)]
        else:
            cache.apply([Removed([bytes(tokens)])])
            if tokens in copies:
                copies.remove(tokens)
        came, gone = cache.held.take_changes()
        assert not told & set(came) and set(gone) <= told
        told = told - set(gone) | set(came)
        assert told == set(cache.held) == {keys_of(copy, 1)[-1] for copy in copies}
    cache.apply([Cleared()])
    assert not cache.held and not cache._blocks


def test_blocks_after_an_unknown_parent_are_reported_and_not_guessed():
    cache = mirror()
    assert cache.apply([stored([1, 2, 3, 4], first=1)]) == 1 and not cache.held


def test_an_image_does_not_pass_for_the_text_that_stands_in_for_it():
    cache, tokens = mirror(), [1, 2, 3, 4, 5, 6]
    cache.apply([stored(tokens, extra_keys=[[ROOT.hex()], [["f" * 64, 0]], None])])
    assert len(cache.held) == 3 and set(cache.held) & set(keys_of(tokens)) == {keys_of(tokens)[0]}


def test_a_checkpoint_needs_every_group_of_state_layers():
    cache, tokens = mirror(), [1, 2, 3, 4]
    states = [
        Stored([bytes(tokens)], None, tokens, 2, group_idx=group, kv_cache_spec_kind="mamba")
        for group in (0, 1)
    ]
    cache.apply([*states, stored(tokens, group_idx=2)])
    assert set(cache.held) == {*keys_of(tokens), checkpoint_key(keys_of(tokens)[1])}
    cache.apply([Removed([bytes(tokens)], group_idx=1)])
    assert set(cache.held) == set(keys_of(tokens))


def test_a_window_that_slides_on_takes_nothing_from_full_attention():
    cache, tokens = mirror(), [1, 2, 3, 4]
    cache.apply([stored(tokens, group_idx=0, kv_cache_spec_kind="sliding_window")])
    cache.apply([stored(tokens, group_idx=1), Removed([bytes([1, 2])], group_idx=0)])
    assert set(cache.held) == set(keys_of(tokens))


def test_a_large_block_is_indexed_in_the_unit_that_vllm_matches():
    cache, tokens = mirror(), list(range(8))
    partial = Stored([b"partial"], b"unreported", [8, 9], 2)
    assert not cache.apply([stored(tokens, size=4), partial])
    assert set(cache.held) == set(keys_of(tokens))


def frames(*events):
    return [b"", (7).to_bytes(8, "big"), msgspec.msgpack.encode([0.5, events, 0, "new"])]


def test_new_kinds_of_event_and_offloaded_blocks_are_skipped():
    offloaded = ["BlockRemoved", [1], "CPU"]
    batch = read_batch(frames({"type": "BlockMoved"}, offloaded, ["BlockRemoved", [2]]))
    assert batch == (7, [Removed([2])])


@pytest.mark.parametrize(
    "garbage",
    [
        [b"one frame"],
        [b"", b"7", frames()[2]],
        [b"", bytes(8), b"\xc1"],
        frames([]),
        frames({"no": "type"}),
        frames([["unhashable"]]),
        frames(["BlockStored", [1], None, [-1], 1]),
        frames(["BlockStored", [1], None, [], 0]),
    ],
)
def test_garbage_is_one_kind_of_error(garbage):
    with pytest.raises(GarbledBatch):
        read_batch(garbage)
