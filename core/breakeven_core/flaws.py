"""Finding prompts that break their own prefix, by comparing each with earlier ones.

It keeps only hashes, and what it finds names a place, never any text.
"""

from bisect import bisect_right

import numpy as np

from breakeven_core.outline import Column, Form, Outline, Part, outline_of, parts_of, split
from breakeven_core.prompts import Body
from breakeven_core.protocol import Flaw, FlawKind

_MEMORY_BYTES = 48 << 20
_KEY_BYTES = 100  # an int and its place in a dict
# Less text than this is often the same by chance, and is worth only a block or two.
_LEAST_LOST_BYTES = 128
# With more changed sentences than this, it is other data in the same form, not a stray value,
# unless far more fixed text than changed has come before.
_MOST_CHANGED_PIECES = 8
_LEAST_KEPT_RATIO = 4


class _Generation:
    def __init__(self) -> None:
        self.outlines: dict[int, Outline] = {}
        """By key, a recent prompt that has it."""
        self.pieces: dict[int, Column] = {}
        self.memory_bytes = 0


class FlawFinder:
    """It remembers two generations of prompts, and drops the older when the younger is full."""

    def __init__(self, memory: int = _MEMORY_BYTES) -> None:
        self._memory = memory
        self._young, self._old = _Generation(), _Generation()

    def inspect(self, body: Body, salt: str, prompt_tokens: int) -> tuple[Flaw, ...]:
        """`body` must be one that can be tokenized."""
        parts = list(parts_of(body))
        if not parts:
            return ()
        if self._young.memory_bytes > self._memory // 2:
            self._young, self._old = _Generation(), self._young
        outline = outline_of(parts, self._split)
        self._young.memory_bytes += outline.memory_bytes
        tokens_per_byte = prompt_tokens / max(outline.total_size, 1)

        def look_up(form: Form, salt: str | None) -> tuple[int, Outline]:
            scope = np.uint64(hash((form, salt)) % (1 << 64))
            return self._look_up_and_add((outline.keys[form] + scope).tolist(), outline)

        reached, _ = look_up(Form.EXACT, salt)
        flaws = []
        if salt and (shared := look_up(Form.EXACT, None)[0]) > reached:
            lost = int(outline.size[reached:shared].sum())
            flaws.append(Flaw("OtherTenant", "", round(lost * tokens_per_byte)))
            reached = shared
        for form in (Form.UNSPACED, Form.MASKED, Form.UNORDERED):
            depth, other = look_up(form, salt)
            if depth <= reached:
                continue
            broken = _shared_pieces(outline, other, Form(form - 1))
            lost = _lost_bytes(outline, other, form, broken, reached, depth)
            if lost >= _LEAST_LOST_BYTES:
                kind, place = _name(outline, other, form, broken, parts)
                flaws.append(Flaw(kind, place, round(lost * tokens_per_byte)))
                reached = depth
        return tuple(flaws)

    def _split(self, part: Part) -> Column:
        key = hash((part.role, part.text))
        if (table := self._young.pieces.get(key)) is None:
            table = self._old.pieces[key] if key in self._old.pieces else split(part)
            self._young.pieces[key] = table
            self._young.memory_bytes += table.nbytes + 3 * _KEY_BYTES
        return table

    def _look_up_and_add(self, keys: list[int], outline: Outline) -> tuple[int, Outline]:
        """How many pieces it shares with the closest earlier prompt, and that prompt."""
        young, old = self._young.outlines, self._old.outlines
        depth = len(keys)
        while depth and keys[depth - 1] not in young and keys[depth - 1] not in old:
            depth -= 1
        other = young.get(keys[depth - 1]) or old.get(keys[depth - 1], outline)
        new = keys[depth - 1 :] if depth and keys[depth - 1] in young else keys
        young.update(dict.fromkeys(new, outline))
        self._young.memory_bytes += len(new) * _KEY_BYTES
        return depth, other


def _shared_pieces(outline: Outline, other: Outline, form: Form) -> int:
    shared = np.flatnonzero(np.isin(outline.keys[form], other.keys[form]))
    return int(shared[-1]) + 1 if len(shared) else 0


def _lost_bytes(
    outline: Outline, other: Outline, form: Form, broken: int, reached: int, depth: int
) -> int:
    """What would have hit but for the piece `broken`, and did not hit anyway."""
    sizes = outline.size[broken + 1 : depth]
    if form is Form.MASKED:
        same = np.isin(outline.own[broken + 1 : depth], other.own)
        early = np.cumsum(~same) < _MOST_CHANGED_PIECES
        kept, changed = sizes[early & same].sum(), sizes[early & ~same].sum()
        sizes = sizes * (early & same & (early.all() or kept > _LEAST_KEPT_RATIO * changed))
    return int(sizes[max(reached - broken - 1, 0) :].sum())


def _name(
    outline: Outline, other: Outline, form: Form, broken: int, parts: list[Part]
) -> tuple[FlawKind, str]:
    index = bisect_right(outline.part_ends, broken)
    place = parts[index].place
    in_tools = place.startswith("tools")
    line = place if in_tools else f"{place}, line {outline.line[broken]}"
    if form is Form.UNSPACED:
        return "Whitespace", line
    if form is Form.MASKED:
        time = outline.times[broken]
        times_before = other.times[max(broken - 1, 0) : broken + 2]
        return "Timestamp" if time and time not in times_before else "Identifier", line
    if in_tools:
        return "ReorderedTools", "tools"
    if _contents(outline)[index] in _contents(other):
        return "ReorderedExamples", place
    return "ReorderedChunks", line


def _contents(outline: Outline) -> list[bytes]:
    """Something that is equal for equal parts, wherever they stand."""
    return [part.tobytes() for part in np.split(outline.own, outline.part_ends[:-1])]
