"""Which decodes begin with the same pages, so that attention can read those pages once."""

from bisect import bisect_left
from collections import defaultdict
from itertools import pairwise

from breakeven_engine.sequence import Sequence, SharedPrefix

# A shorter prefix saves less than merging it with the rest costs.
_LEAST_TOKENS = 256


def shared_prefixes(
    sequences: list[Sequence], block_size: int, least_saving: int
) -> list[SharedPrefix]:
    """Disjoint groups that save the most reads, or none if that is under `least_saving` tokens."""
    first = max(_LEAST_TOKENS // block_size, 1) - 1
    families: defaultdict[int, list[int]] = defaultdict(list)
    for index, sequence in enumerate(sequences):
        if len(sequence.pages) > first:
            families[sequence.pages[first]].append(index)
    groups = []
    for members in families.values():
        if len(members) > 1:
            members.sort(key=lambda index: sequences[index].pages)
            pages = (sequences[index].pages for index in members)
            common = [
                _common_pages(one, other, first) * block_size for one, other in pairwise(pages)
            ]
            groups += _best_groups(members, common)
    return groups if saved_tokens(groups) >= least_saving else []


def saved_tokens(groups: list[SharedPrefix]) -> int:
    return sum((len(group.members) - 1) * group.tokens for group in groups)


def _common_pages(one: list[int], other: list[int], known: int) -> int:
    """A page's hash covers all before it, so sharing one page means equal KV up to there."""
    places = range(min(len(one), len(other)))
    return bisect_left(places, True, lo=known, key=lambda place: one[place] != other[place])


def _best_groups(members: list[int], common: list[int]) -> list[SharedPrefix]:
    """Joins neighbours from the longest common prefix down, keeping whichever saves more: the
    joined run as one group, or the groups that its two halves had."""
    end_of, start_of = list(range(len(members))), list(range(len(members)))
    best: list[list[SharedPrefix]] = [[] for _ in members]
    saving = [0] * len(members)
    for left in sorted(range(len(common)), key=common.__getitem__, reverse=True):
        start, end = start_of[left], end_of[left + 1]
        end_of[start], start_of[end] = end, start
        apart, joined = saving[start] + saving[left + 1], (end - start) * common[left]
        saving[start] = max(apart, joined)
        if joined >= apart:
            best[start] = [SharedPrefix(members[start : end + 1], common[left])]
        else:
            best[start] += best[left + 1]
    return best[0]
