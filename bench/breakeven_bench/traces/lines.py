"""The JSON objects of a JSON Lines file, gzipped or not, with their line numbers."""

import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path
from typing import Any

import msgspec

from breakeven_core.errors import ConfigError

MAX_LINE_CHARS = 64 << 20
_GZIP_MAGIC = b"\x1f\x8b"
_NOT_A_NUMBER = re.compile(r'": ?-?(NaN|Infinity)')
_decode = msgspec.json.Decoder(dict[str, Any]).decode


def bad_line(path: Path, number: int, problem: object) -> ConfigError:
    return ConfigError(f"{path}, line {number}: {problem}")


def read_objects(
    path: Path, advance: Callable[[int], None]
) -> Iterator[tuple[int, dict[str, Any]]]:
    """`advance` is told of the file's bytes as they are read."""
    number = done = 0
    try:
        with path.open("rb") as raw:
            data = gzip.GzipFile(fileobj=raw) if raw.peek().startswith(_GZIP_MAGIC) else raw
            text = io.TextIOWrapper(data, "utf-8", "surrogateescape")
            for number in count(1):
                if not (line := text.readline(MAX_LINE_CHARS + 1)):
                    return
                if len(line) > MAX_LINE_CHARS:
                    raise bad_line(path, number, f"it is over {MAX_LINE_CHARS >> 20} MiB long")
                if raw.seekable() and number % 16 == 1:
                    advance(raw.tell() - done)
                    done = raw.tell()
                # Files that were joined end to end have a byte-order mark at each joint.
                if line := line.lstrip("\ufeff").strip():
                    yield number, _parse(line, path, number)
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise bad_line(path, number, "the gzip data is damaged or cut short") from None
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None


def _parse(line: str, path: Path, number: int) -> dict[str, Any]:
    try:
        return _decode(line)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        if isinstance(error, UnicodeError) or "\0" in line:
            problem = "it is not UTF-8 text: save the file as UTF-8"
        elif number == 1 and (line == "{" or line.startswith("[")):
            problem = "each line must be one whole JSON object; `jq -c '.[]'` converts an array"
        elif "invalid character" in str(error) and _NOT_A_NUMBER.search(line):
            problem = "JSON has no NaN or Infinity: write a number or null"
        else:
            problem = f"it is not one JSON object ({error})"
    raise bad_line(path, number, problem)
