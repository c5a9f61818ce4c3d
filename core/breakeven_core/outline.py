"""A prompt's text as hashes of its sentences, in forms that each forgive one more difference.

Two prompts agree in a form up to the deepest key that they share in it. Where a more forgiving
form agrees for longer, the difference that it forgives is what broke the prefix.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from itertools import accumulate, filterfalse, pairwise
from string import ascii_letters, ascii_lowercase, digits
from typing import NamedTuple, TypeAlias
from zlib import crc32

import msgspec
import numpy as np
from numpy.typing import NDArray

from breakeven_core.conversation import template_messages
from breakeven_core.mixing import mixed
from breakeven_core.prompts import Body, plain_prompt

Column: TypeAlias = NDArray[np.uint64]

# Beyond these, the rest of a message is one piece, and the rest of a prompt is left out.
_DETAILED_BYTES = 1 << 17
_MOST_PIECES = 1 << 13

# A piece ends with a sentence, a line or its fortieth word, and keeps the space after it.
_PIECE = re.compile(rb"(?=[\s\S])(?:\S++(?<![.!?])[ \t]++){0,39}+\S*+\s*+")
# Chinese and Japanese have no spaces, so there a piece also ends with these marks.
_WIDE_STOP = re.compile("。|！|？|，|、".encode())  # noqa: RUF001
_CALENDAR = (
    "monday tuesday wednesday thursday friday saturday sunday january february march april may "
    "june july august september october november december"
)
_DATE_WORDS = frozenset(
    word.encode() for name in _CALENDAR.split() for word in (name, name[:3], "am", "pm")
)
_TIME = re.compile(
    rb"\d{4}-\d\d-\d\d|\d\d?:\d\d(?::\d\d(?:\.\d+)?)?|\d\d?[/.]\d\d?[/.]\d\d+"
    rb"|\b1\d{9}(?:\d{3})?(?:\.\d+)?\b|\b20\d{6}T\d{6}"
    rb"|\b(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]* \d\d?|\b\d\d? \w+ 20\d\d"
    + r"|\d\d?(?:月|时|時|点)\d\d?".encode()
)


def _plain_byte(byte: int) -> int:
    """Punctuation parts words, except that which joins the parts of an id."""
    char = chr(byte)
    if char in ascii_letters + digits:
        return ord(char.lower())
    return ord(ascii_lowercase[byte % 26]) if byte > 127 or char in "-_" else ord(" ")


_PLAIN = bytes(map(_plain_byte, range(256)))


class Form(IntEnum):
    EXACT = 0
    UNSPACED = 1
    """Without whitespace."""
    MASKED = 2
    """Also without dates, and without any word that has a digit in it."""
    UNORDERED = 3
    """Also in any order."""


class Part(NamedTuple):
    """A tool, a message, or the whole of a plain prompt."""

    place: str
    role: bytes
    text: bytes


class Pieces(NamedTuple):
    """Columns with a row for each piece."""

    exact: Column
    unspaced: Column
    masked: Column
    """These three are running checksums, which do not depend on where pieces end."""
    words: Column
    """Of the masked piece alone."""
    own: Column
    """Of the unspaced piece alone."""
    times: Column
    """Of the dates and times in it."""
    size: Column
    line: Column


@dataclass(frozen=True, slots=True)
class Outline:
    keys: Column
    """For each `Form`, the key of the prompt up to the end of each piece."""
    own: NDArray[np.uint32]
    times: NDArray[np.uint32]
    size: NDArray[np.uint32]
    line: NDArray[np.uint32]
    part_ends: list[int]
    total_size: int

    @property
    def memory_bytes(self) -> int:
        return self.keys.nbytes + 4 * self.own.nbytes + 40 * len(self.part_ends) + 1000


def parts_of(body: Body) -> Iterator[Part]:
    """In the order in which templates put them. A prompt of token ids has none."""
    if body.get("messages") is None:
        if isinstance(prompt := plain_prompt(body), str):
            yield Part("prompt", b"", prompt.encode())
        return
    tools = body.get("tools")
    for index, tool in enumerate(tools if isinstance(tools, list) else ()):
        # With each field on a line, fields in another order are seen for what they are.
        text = msgspec.json.format(msgspec.json.encode(tool), indent=1)
        yield Part(f"tools[{index}]", b"tool", text)
    for index, message in enumerate(template_messages(body)):
        calls = (msgspec.json.encode(call["function"]) for call in message.get("tool_calls", ()))
        text = b"".join([message["content"].encode(), *calls])
        yield Part(f"messages[{index}]", message["role"].encode(), text)


def split(part: Part) -> Column:
    """The rows are the fields of `Pieces`."""
    text = part.text[:_DETAILED_BYTES]
    stops = [0, *(stop.end() for stop in _WIDE_STOP.finditer(text)), len(text)]
    pieces = [piece for span in pairwise(stops) for piece in _PIECE.findall(text, *span)]
    pieces = pieces[:_MOST_PIECES] or [b""]
    rest = part.text[sum(map(len, pieces)) :]
    rows: list[tuple[int, ...]] = []
    exact = unspaced = masked = crc32(part.role)
    line = 1
    for piece in pieces:
        tight = b"".join(piece.split())
        words = piece.translate(_PLAIN).split()
        kept = [*filterfalse(_DATE_WORDS.__contains__, filter(bytes.isalpha, words))]
        times = b"".join(_TIME.findall(piece, 0, 1000)) if len(kept) < len(words) else b""
        stable = b"".join(kept)
        exact = crc32(piece, exact)
        unspaced = crc32(tight, unspaced)
        masked = crc32(stable, masked)
        hashes = exact, unspaced, masked, crc32(stable), crc32(tight), crc32(times)
        rows.append((*hashes, len(tight), line))
        line += piece.count(b"\n")
    if rest:
        running = (crc32(rest, start) for start in (exact, unspaced, masked))
        rows.append((*running, crc32(rest), crc32(rest), 0, len(rest), line))
    return np.array(rows, np.uint64).T


def outline_of(parts: list[Part], split: Callable[[Part], Column] = split) -> Outline:
    tables, count = [], 0
    for part in parts:
        tables.append(split(part))
        if (count := count + tables[-1].shape[1]) >= _MOST_PIECES:
            break
    counts = [table.shape[1] for table in tables]
    table = np.concatenate(tables, axis=1)
    pieces, ends = Pieces(*table), list(accumulate(counts))

    # A key is the sum of the earlier parts' checksums, each mixed with its position, and its own.
    positions = np.repeat(np.arange(1, len(counts) + 1, dtype=np.uint64), counts)
    running = mixed(table[: Form.UNORDERED] | positions << np.uint64(32))
    whole = running[:, np.array(ends) - 1]
    ordered = running + np.repeat(np.cumsum(whole, axis=1) - whole, counts, axis=1)
    keys = np.vstack([ordered, np.cumsum(mixed(pieces.words))])

    own, times, size, line = table[-4:].astype(np.uint32)
    left_out = sum(len(part.text) for part in parts[len(tables) :])
    return Outline(keys, own, times, size, line, ends, int(size.sum()) + left_out)
