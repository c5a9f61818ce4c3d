"""What tokens look like to a client."""

import re
import tempfile
from functools import cache
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers

from breakeven_core.prompts import Prompter
from breakeven_engine.server.text import Decode

# Byte-level BPE writes the printable bytes as themselves, and the others from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {byte: byte for byte in _PRINTABLE} | dict(
    enumerate(sorted(set(range(256)) - set(_PRINTABLE)), start=0x100)
)


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.bytes_of = cache(self._bytes_of)
        self.name_of = cache(self._name_of)
        self.decoder = cache(self._decoder)
        added = tokenizer.get_added_tokens_decoder()
        self._unwritten = {token: each.content for token, each in added.items() if each.special}
        self.special_tokens = {
            each.content: token
            for token, each in added.items()
            if each.special or re.fullmatch("<.*>", each.content)
        }
        """Those that llguidance matches only by their id, never as text."""

    def decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))

    def decode_with_marks(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=False))

    def _decoder(self, marks: frozenset[str]) -> Decode:
        """Like `decode`, but it writes those special tokens that are among `marks`."""
        dropped = {token for token, text in self._unwritten.items() if text not in marks}
        if len(dropped) == len(self._unwritten):
            return self.decode
        return lambda tokens: self.decode_with_marks([t for t in tokens if t not in dropped])

    def _bytes_of(self, token: int) -> bytes:
        """Exact also where a token is only part of a character."""
        piece = self._tokenizer.id_to_token(token) or ""
        if fallback := re.fullmatch("<0x(..)>", piece):
            return bytes.fromhex(fallback[1])
        text: str = self._tokenizer.decode([token], skip_special_tokens=False)
        if "\ufffd" in text and all(ord(letter) in _BYTE_OF for letter in piece):
            return bytes(_BYTE_OF[ord(letter)] for letter in piece)
        # SentencePiece drops the space at the start of a text.
        return (piece.replace("▁", " ") if piece.startswith("▁") else text).encode()

    def _name_of(self, token: int) -> str:
        raw = self.bytes_of(token)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


def numeric_prompter(vocab_size: int) -> Prompter:
    """For random weights that come with no tokenizer: each token is written as its id."""
    words = {str(token): token for token in range(vocab_size)}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save(f"{folder}/tokenizer.json")
        return Prompter(Path(folder))
