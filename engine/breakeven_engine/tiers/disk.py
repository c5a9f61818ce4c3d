"""A folder with one file for each entry. The folder is its own index, so engines can share it.

A file appears whole, by a rename, and its modification time is its last use. The file `used` counts
the bytes under a lock. Whoever would take that count past the limit first lists the folder, deletes
the oldest tenth and corrects the count.
"""

import contextlib
import errno
import fcntl
import os
import re
import secrets
from collections.abc import Iterator, Sequence
from itertools import accumulate, takewhile
from pathlib import Path

from breakeven_core.errors import ConfigError
from breakeven_engine.tiers.store import (
    CHECKSUM_BYTES,
    FORMAT_VERSION,
    Entry,
    Room,
    StoreError,
    checksum,
)

_SECTOR = 4096
_OURS = re.compile(r"[0-9a-f]{64}-[0-9a-f]{16}-[0-9a-f]{8}(\.[0-9a-f]+)?")


def _on_disk(size: int) -> int:
    return -(-size // _SECTOR) * _SECTOR


@contextlib.contextmanager
def _store_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(error.strerror) from error


class DiskStore:
    def __init__(self, path: Path, size: int) -> None:
        self._root, self._size = path / f"v{FORMAT_VERSION}", size
        try:
            self._root.mkdir(0o700, parents=True, exist_ok=True)
            os.close(self._open_count())
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # space may come free later
                raise ConfigError(f"--disk-cache-path {path}: {error.strerror}") from None

    def count(self, addresses: Iterator[str]) -> int:
        return len(list(takewhile(self._has, addresses)))

    def first(self, addresses: Iterator[str]) -> int | None:
        return next((n for n, each in enumerate(addresses) if self._has(each)), None)

    @_store_errors()
    def read(self, entries: Sequence[Entry]) -> int:
        for number, entry in enumerate(entries):
            sealed = bytearray(CHECKSUM_BYTES)
            try:
                file = os.open(self._file(entry.address), os.O_RDONLY)
            except FileNotFoundError:
                return number
            try:
                os.readv(file, [entry.pages.data, sealed])
            finally:
                os.close(file)
            if sealed != checksum(entry):
                Path(self._file(entry.address)).unlink(missing_ok=True)
                return number
        return len(entries)

    @_store_errors()
    def refresh(self, stamps: dict[str, int]) -> set[str]:
        missing = set()
        for address, stamp in stamps.items():
            try:
                os.utime(self._file(address), ns=(stamp, stamp))
            except FileNotFoundError:
                missing.add(address)
        return missing

    @_store_errors()
    def write(self, entries: Sequence[Entry]) -> Room:
        sizes = accumulate(_on_disk(entry.pages.nbytes + CHECKSUM_BYTES) for entry in entries)
        totals = [total for total in sizes if total <= self._size]
        if not totals:
            raise StoreError("--disk-cache-size is too small for this model")
        entries, needed = entries[: len(totals)], totals[-1]
        with self._locked_count() as count:
            used = int.from_bytes(os.pread(count, 8, 0))
            if used + needed > self._size:
                used, _ = self._trim(min(self._size * 9 // 10, self._size - needed))
            try:
                os.pwrite(count, (used + needed).to_bytes(8), 0)
                for entry in entries:
                    self._write(entry)
            except OSError as error:
                if error.errno in (
                    errno.ENOSPC,
                    errno.EDQUOT,
                ):  # or old entries would stay for good
                    os.pwrite(count, self._trim(used * 9 // 10)[0].to_bytes(8), 0)
                raise
        return Room(used + needed, self._size)

    @_store_errors()
    def survey(self) -> tuple[Room, list[str]]:
        with self._locked_count() as count:
            used, names = self._trim(self._size)
            os.pwrite(count, used.to_bytes(8), 0)
        return Room(used, self._size), names

    def _file(self, address: str) -> str:
        return f"{self._root}/{address[:2]}/{address}"

    def _has(self, address: str) -> bool:
        return os.access(self._file(address), os.F_OK)

    def _open_count(self) -> int:
        return os.open(self._root / "used", os.O_RDWR | os.O_CREAT, 0o600)

    @contextlib.contextmanager
    def _locked_count(self) -> Iterator[int]:
        self._root.mkdir(0o700, parents=True, exist_ok=True)  # someone may have emptied the folder
        count = self._open_count()
        try:
            fcntl.flock(count, fcntl.LOCK_EX)
            yield count
        finally:
            os.close(count)

    def _write(self, entry: Entry) -> None:
        """No fsync: after a power cut, the checksum tells."""
        target = Path(self._file(entry.address))
        target.parent.mkdir(0o700, exist_ok=True)
        partial = target.with_suffix(f".{secrets.token_hex(4)}")
        try:
            with partial.open("xb") as file:
                file.writelines((entry.pages.data, checksum(entry)))
            os.utime(partial, ns=(entry.stamp, entry.stamp))
            partial.replace(target)
        except OSError:
            partial.unlink(missing_ok=True)
            raise

    def _trim(self, most_bytes: int) -> tuple[int, list[str]]:
        """Under the lock nobody writes, so a partial file is what a killed engine left."""
        files = []
        for shard in self._root.glob("??/"):
            with os.scandir(shard) as listing:
                for file in listing:
                    with contextlib.suppress(FileNotFoundError):
                        if (ours := _OURS.fullmatch(file.name)) and ours[1]:
                            Path(file).unlink()
                        elif ours:
                            status = file.stat()
                            files.append((status.st_mtime_ns, _on_disk(status.st_size), file.name))
        files.sort(reverse=True)
        used = sum(size for _, size, _ in files)
        while used > most_bytes:
            _, size, address = files.pop()
            Path(self._file(address)).unlink(missing_ok=True)
            used -= size
        return used, [address for _, _, address in reversed(files)]
