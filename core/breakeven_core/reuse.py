"""How much of a prompt a cache can serve. Engines, routers and the shadow cache share these rules.

A dense model resumes after any cached block. A hybrid model also needs its recurrent state there,
so it resumes only at a *checkpoint*. All positions here count whole blocks.
"""

from collections.abc import Container, Iterable, Sequence

from breakeven_core.hashing import checkpoint_key


def reusable_blocks(prompt_tokens: int, block_size: int) -> int:
    """The most that a prompt can hit: its last token must run, to give the first logits."""
    return (prompt_tokens - 1) // block_size


def resumable_blocks(keys: Sequence[int], matched: int, cached: Container[int]) -> int:
    """The deepest checkpoint among the first `matched` blocks, whose KV is cached."""
    while matched and checkpoint_key(keys[matched - 1]) not in cached:
        matched -= 1
    return matched


def planned_checkpoints(
    prompt_tokens: int, resume_points: Iterable[int], block_size: int, matched: int, resumed: int
) -> list[int]:
    """Where a prefill that starts at block `resumed` saves states, in order.

    These are the places where a later prompt is likely to part from this one: where this one left
    the cached path, the template's `resume_points` (in tokens), and its own end. Engines add one
    more at the last whole block of the reply.
    """
    last = reusable_blocks(prompt_tokens, block_size)
    places = {matched, last, *(point // block_size for point in resume_points)}
    return sorted(place for place in places if resumed < place <= last)
