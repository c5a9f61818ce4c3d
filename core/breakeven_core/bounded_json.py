"""Limits on a client's JSON.

Parsing holds the GIL, and an empty list takes twenty times its three bytes in memory. So values
are counted before parsing, by the marks between them. Marks inside strings count too, which costs
real prompts nothing: a context of a million tokens holds fewer.
"""

from breakeven_core.errors import RequestError

MOST_DEPTH = 64
MOST_MARKS = 300_000
"""Of `[`, `{` and `:`. What follows one costs several times as much as a number in a list."""
MOST_COMMAS = 1_200_000


def require_few_values(data: bytes, what: str) -> None:
    if len(data) > MOST_MARKS and (
        data.count(b",") > MOST_COMMAS or sum(map(data.count, b"[{:")) > MOST_MARKS
    ):
        raise RequestError(
            f"{what} is over the limit of {MOST_MARKS} opening brackets and colons, "
            f"or {MOST_COMMAS} commas",
            status=413,
        )


def require_shallow(value: object, what: str) -> None:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MOST_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else _unless_ids(parent))
            if type(child) is dict or type(child) is list
        ]
        if not level:
            return
    raise too_deep(what)


def too_deep(what: str) -> RequestError:
    return RequestError(f"{what} is nested beyond the limit of {MOST_DEPTH} levels")


def _unless_ids(items: list[object]) -> list[object]:
    """A prompt of token ids is passed over at the speed of C."""
    return [] if len(items) > 64 and set(map(type, items)) == {int} else items
