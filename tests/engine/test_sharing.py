from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from breakeven_engine.sharing import saved_tokens, shared_prefixes

BLOCK = 256


def sequences(*paths):
    """A page is named by the whole path to it, and each sequence ends in a page of its own."""
    return [
        SimpleNamespace(pages=[*(path[: depth + 1] for depth in range(len(path))), f"own {number}"])
        for number, path in enumerate(paths)
    ]


def groups(*paths, least_saving=1):
    found = shared_prefixes(sequences(*paths), BLOCK, least_saving)
    return sorted((sorted(group.members), group.tokens // BLOCK) for group in found)


def test_long_prefixes_under_one_short_system_prompt_are_read_apart():
    assert groups("saaaa", "sbbbb", "saaaa", "sbbbb", "x") == [([0, 2], 5), ([1, 3], 5)]


def test_a_long_system_prompt_is_read_once_for_all():
    assert groups("ssssa", "ssssb", "ssssa", "ssssb") == [([0, 1, 2, 3], 4)]


def test_it_steps_aside_where_little_is_saved():
    assert groups("aa", "aa", least_saving=2 * BLOCK + 1) == []


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.text("ab", max_size=6), max_size=12))
def test_groups_are_disjoint_truly_shared_and_the_best_there_are(paths):
    def best(paths, depth):
        branches = [[path for path in paths if path[depth : depth + 1] == x] for x in "ab"]
        deeper = sum(best(branch, depth + 1) for branch in branches if branch)
        return max((len(paths) - 1) * depth, deeper)

    found = shared_prefixes(sequences(*paths), BLOCK, 1)
    members = [member for group in found for member in group.members]
    assert len(set(members)) == len(members)
    for group in found:
        (prefix,) = {paths[member][: group.tokens // BLOCK] for member in group.members}
        assert len(prefix) * BLOCK == group.tokens
    assert saved_tokens(found) == best(paths, 0) * BLOCK
