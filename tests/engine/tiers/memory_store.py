"""A store in a dict, with faults on demand, for tests that must not depend on threads' timing."""

from concurrent.futures import Future
from itertools import takewhile
from unittest import mock

from breakeven_engine.tiers.store import Room, StoreError


class _InlineThreads:
    def __init__(self, *_):
        pass

    def submit(self, work):
        future = Future()
        future.set_result(work())
        return future


def threads_inline():
    return mock.patch("breakeven_engine.tiers.calls.ThreadPoolExecutor", _InlineThreads)


class MemoryStore:
    def __init__(self):
        self.values, self.dead = {}, False

    def suffer(self, fault):
        self.dead = fault == "dead"
        if fault == "flush":
            self.values.clear()
        elif fault == "lose one" and self.values:
            del self.values[sorted(self.values)[0]]

    def count(self, addresses):
        return len(list(takewhile(self._alive().__contains__, addresses)))

    def first(self, addresses):
        return next((n for n, each in enumerate(addresses) if each in self._alive()), None)

    def read(self, entries):
        count = self.count(entry.address for entry in entries)
        for entry in entries[:count]:
            entry.pages[:] = self.values[entry.address]
        return count

    def refresh(self, stamps):
        return stamps.keys() - self._alive().keys()

    def write(self, entries):
        self._alive().update((entry.address, entry.pages.copy()) for entry in entries)
        return self.survey()[0]

    def survey(self):
        return Room(8 * len(self._alive()), 1 << 20), list(self.values)

    def _alive(self):
        if self.dead:
            raise StoreError("it is dead")
        return self.values
