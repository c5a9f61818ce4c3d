"""One task per resource, which reconciles it whenever anything about it may have changed."""

import asyncio
import contextlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Awaitable
from dataclasses import dataclass, field

import pydantic

from breakeven_core.errors import ConfigError
from breakeven_operator.api import Api, ApiError
from breakeven_operator.cache import Cache
from breakeven_operator.kinds import Object, Owner
from breakeven_operator.metrics import Metrics
from breakeven_operator.pod_parts import Installation
from breakeven_operator.problems import Problem
from breakeven_operator.writer import Writer

log = logging.getLogger(__name__)

_GATHER_SECONDS = 0.1  # changes come in bursts
_LONGEST_RETRY_SECONDS = 30


@dataclass(frozen=True, slots=True)
class Context:
    """What all workers share."""

    api: Api
    cache: Cache
    installation: Installation
    metrics: Metrics
    turns: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(16))
    """Bounds the calls in flight, so that a flood of resources cannot crowd out the lease's."""
    benchmark_turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held from seeing that no benchmark runs until the new one is in the cache."""


class Worker(ABC):
    def __init__(self, owner: Owner, context: Context) -> None:
        self.owner, self._context = owner, context
        self._writer = Writer(owner, context.api, context.cache)
        self._woken = asyncio.Event()

    @abstractmethod
    async def reconcile(self, body: Object) -> float | None:
        """Acts on the present state, never on a change. Returns the seconds until it is due."""

    def wake(self) -> None:
        self._woken.set()

    async def run(self) -> None:
        failures = 0
        while True:
            try:
                due = await self._take_turn()
                failures = 0
            except Exception as error:
                self._report(error)
                await asyncio.sleep(min(0.5 * 2 ** min(failures, 8), _LONGEST_RETRY_SECONDS))
                failures += 1
                continue
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(due):
                    await self._woken.wait()
            await asyncio.sleep(_GATHER_SECONDS)

    async def _take_turn(self) -> float | None:
        owner, context = self.owner, self._context
        async with context.turns:
            self._woken.clear()
            body = context.cache.get(owner.kind, owner.namespace, owner.name)
            with context.metrics.reconcile_seconds.labels(owner.kind.name).time():
                return await self.reconcile(body) if body else None

    def _report(self, error: Exception) -> None:
        self._context.metrics.reconcile_errors.labels(self.owner.kind.name).inc()
        traceback = not isinstance(error, ApiError)
        log.warning("%s: will try again: %s", self.owner, error, exc_info=traceback)


async def obstacle(work: Awaitable[None]) -> Problem | None:
    """What the user must fix before `work` can succeed. Passing faults are raised."""
    try:
        await work
    except Problem as problem:
        return problem
    except ConfigError as error:
        return Problem("InvalidSpec", str(error))
    except ApiError as error:
        if not error.is_refusal:
            raise
        return Problem("Rejected", f"the API server refuses what the spec becomes: {error}")
    return None


def invalid_spec(error: pydantic.ValidationError) -> Problem:
    """The API server has checked the spec, but against a CRD that may be newer than we are."""
    first = error.errors()[0]
    return Problem("InvalidSpec", f"{'.'.join(map(str, first['loc']))}: {first['msg']}")
