"""The disk and a real Valkey server, as stores of bytes."""

import errno
import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from breakeven_core.errors import ConfigError
from breakeven_engine.tiers.disk import DiskStore
from breakeven_engine.tiers.shared import SharedStore
from breakeven_engine.tiers.store import Addresses, Entry, StoreError
from tests.support.valkey import valkey

SIZE = 8000


def entry(number, fill=None):
    address = Addresses("model").of(hashlib.sha256(str(number).encode()).digest())
    return Entry(address, np.full(SIZE, number % 251 if fill is None else fill, np.uint8), number)


def readable(store, numbers):
    """Those that come back, each with the right bytes."""
    blanks = {number: entry(number, fill=255) for number in numbers}
    found = [number for number, blank in blanks.items() if store.read([blank])]
    assert all((blanks[number].pages == entry(number).pages).all() for number in found)
    return found


def files(folder):
    return sorted(folder.glob("v1/*/*"))


def file_of(folder, number):
    return next(folder.rglob(entry(number).address))


DAMAGE = {
    "flipped": lambda data, _: data[:100] + bytes([data[100] ^ 1]) + data[101:],
    "cut off": lambda data, _: data[:-1000],
    "empty": lambda *_: b"",
    "another entry's": lambda _, other: other,
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with valkey(tmp_path_factory.mktemp("valkey"), password="secret") as running:
        yield running


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_a_miss_and_is_written_again(tmp_path, damage):
    store = DiskStore(tmp_path, 1 << 20)
    store.write([entry(1), entry(2)])
    first, second = file_of(tmp_path, 1), file_of(tmp_path, 2)
    first.write_bytes(DAMAGE[damage](first.read_bytes(), second.read_bytes()))
    assert readable(store, [1, 2]) == [2]
    assert store.refresh({entry(n).address: n for n in (1, 2)}) == {entry(1).address}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_value_is_a_miss_and_is_written_again(server, damage):
    store = SharedStore(server.url, "secret")
    store.write([entry(1), entry(2)])
    first, second = (f"breakeven:v1:{entry(number).address}" for number in (1, 2))
    server.client.set(first, DAMAGE[damage](*server.client.mget(first, second)))
    assert readable(store, [1, 2]) == [2]
    assert store.refresh({entry(n).address: n for n in (1, 2)}) == {entry(1).address}


def test_engines_that_share_a_folder_keep_to_its_size_and_drop_the_least_recent(tmp_path):
    limit = 40 * 8192
    stores = [DiskStore(tmp_path, limit) for _ in range(3)]
    stores[0].write([entry(0)])
    stores[0].refresh({entry(0).address: 10**9})

    def write(number):
        assert stores[number % 3].write([entry(number)]).used_bytes <= limit

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(write, range(1, 200)))
    assert 30 <= len(files(tmp_path)) <= 40
    kept = readable(stores[1], range(200))
    assert kept[0] == 0 and kept[1] > 140 and kept[-1] == 199


def test_what_a_killed_write_left_is_cleared_and_other_files_are_not(tmp_path):
    DiskStore(tmp_path, 1 << 20).write([entry(1), entry(2)])
    whole = file_of(tmp_path, 1)
    partial = whole.with_suffix(".0badf00d")
    others = [tmp_path / "notes.txt", whole.with_name("notes.txt")]
    for file in (partial, *others):
        file.write_text("x")
    room, addresses = DiskStore(tmp_path, 8192).survey()
    assert (room.used_bytes, addresses) == (8192, [entry(2).address])
    assert not partial.exists() and all(file.exists() for file in others)


def test_a_full_disk_fails_the_write_and_makes_room_for_later_ones(tmp_path, monkeypatch):
    store, replace = DiskStore(tmp_path, 1 << 30), Path.replace

    def replace_if_room(partial, target):
        if len(files(tmp_path)) > 20:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        replace(partial, target)

    monkeypatch.setattr(Path, "replace", replace_if_room)
    store.write([entry(number) for number in range(20)])
    with pytest.raises(StoreError, match="No space"):
        store.write([entry(20)])
    store.write([entry(21)])
    assert readable(store, range(22)) == [*range(2, 20), 21]


def test_the_folder_is_private_and_survives_being_emptied(tmp_path):
    store = DiskStore(tmp_path / "cache", 1 << 20)
    (tmp_path / "cache").rename(tmp_path / "gone")
    assert readable(store, [1]) == []
    store.write([entry(1)])
    assert readable(store, [1]) == [1]
    assert (tmp_path / "cache/v1").stat().st_mode & 0o077 == 0


def test_a_path_that_is_no_folder_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match=r"--disk-cache-path .*file: Not a directory"):
        DiskStore(tmp_path / "file", 1 << 20)


def test_a_wrong_password_is_a_failure_that_names_its_cause(server):
    with pytest.raises(StoreError, match="password"):
        SharedStore(server.url, "wrong").survey()


def test_a_full_server_that_does_not_evict_is_a_failure_that_quotes_no_bytes(tmp_path):
    with valkey(tmp_path, "--maxmemory", "4mb") as small, pytest.raises(StoreError) as failure:
        SharedStore(small.url, None).write([entry(number) for number in range(1000)])
    assert "maxmemory" in str(failure.value) and "breakeven:" not in str(failure.value)


def test_a_folder_smaller_than_one_write_keeps_the_leading_entries(tmp_path):
    store = DiskStore(tmp_path, 3 * 8192)
    store.write([entry(number) for number in range(5)])
    assert readable(store, range(5)) == [0, 1, 2]
