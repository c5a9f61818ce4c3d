"""Text → token ids, paying only for the turns of a conversation that are new.

A tokenizer finds its added tokens first and treats the text between them piece by piece. So a text
cut just before such a token gives the same ids as the whole, and its segments can be remembered.
"""

import re
import threading
from collections import OrderedDict
from collections.abc import Sequence
from itertools import pairwise

from tokenizers import AddedToken, Tokenizer

from breakeven_core.hashing import Tokens, as_tokens

_MEMORY_BYTES = 64 << 20
_ENTRY_BYTES = 300  # what Python spends on an entry, beside its text and ids


class SegmentEncoder:
    """Safe to call from several threads."""

    def __init__(self, tokenizer: Tokenizer, template: str, memory: int = _MEMORY_BYTES) -> None:
        """Cuts at the added tokens that `template` mentions."""
        added = list(tokenizer.get_added_tokens_decoder().values())
        marks = [
            re.escape(token.content)
            for token in added
            if token.content in template and _always_splits(token.content, added)
        ]
        self._marks = re.compile("|".join(marks)) if marks else None
        self._tokenizer = tokenizer
        self._known: OrderedDict[tuple[str, str], Tokens] = OrderedDict()
        self._free_bytes = memory
        self._lock = threading.Lock()

    def has_turns(self, text: str) -> bool:
        return bool(self._marks and self._marks.search(text, 1))

    def encode(self, text: str, salt: str) -> Tokens:
        """Nothing is shared between salts, or timing would tell one tenant of another's text."""
        cuts = [match.start() for match in self._marks.finditer(text)] if self._marks else []
        segments = [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]
        found = {}
        with self._lock:
            for segment in segments:
                if (ids := self._known.get((salt, segment))) is not None:
                    self._known.move_to_end((salt, segment))
                    found[segment] = ids
        if new := [segment for segment in dict.fromkeys(segments) if segment not in found]:
            encodings = self._tokenizer.encode_batch_fast(new, add_special_tokens=False)
            for segment, encoding in zip(new, encodings, strict=True):
                found[segment] = as_tokens(encoding.ids)
                self._remember((salt, segment), found[segment])
        return as_tokens(b"".join(map(found.__getitem__, segments)))

    def _remember(self, key: tuple[str, str], ids: Tokens) -> None:
        with self._lock:
            if self._known.setdefault(key, ids) is ids:
                self._free_bytes -= _size(key, ids)
            while self._free_bytes < 0:
                self._free_bytes += _size(*self._known.popitem(last=False))


def _size(key: tuple[str, str], ids: Tokens) -> int:
    return sum(text.__sizeof__() for text in key) + len(ids) * ids.itemsize + _ENTRY_BYTES


def _always_splits(mark: str, added: Sequence[AddedToken]) -> bool:
    """Whether the tokenizer starts a new piece at `mark`, whatever text comes before it."""
    for token in added:
        text = token.content
        if text.startswith(mark) and (token.lstrip or token.single_word or token.normalized):
            return False
        endings = (text[start:] for start in range(1, len(text)) if text[start] == mark[0])
        if any(mark.startswith(ending) or ending.startswith(mark) for ending in endings):
            return False
    return not mark[0].isspace()  # the token before it may strip that space
