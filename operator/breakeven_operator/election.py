"""One active operator, chosen with a Lease.

The holder only reads the Lease, so that an idle cluster with one operator sees no writes. A standby
marks the Lease, and the holder answers by clearing the mark. A mark that has stood for
`TAKEOVER_SECONDS` lets the standby take over. The holder gives up sooner than that after the last
time it saw the Lease unmarked, so two are never active at once. No clocks are compared.
"""

import asyncio
import contextlib
import logging
import secrets
import socket
import time
from datetime import UTC, datetime

from breakeven_core.errors import BreakevenError
from breakeven_core.resources import GROUP
from breakeven_operator.api import Api, ApiError
from breakeven_operator.kinds import LEASE, Object

log = logging.getLogger(__name__)

TAKEOVER_SECONDS = 15
_GIVE_UP_SECONDS = 10
_POLL_SECONDS = 2
_MARK = f"{GROUP}/standby"


class Election:
    def __init__(self, api: Api, namespace: str, name: str) -> None:
        self._api, self._namespace, self._name = api, namespace, name
        self._path = LEASE.path(namespace, name)
        self._identity = f"{socket.gethostname()}-{secrets.token_hex(4)}"
        self._confirmed_at = 0.0
        self._marked: tuple[str, float] | None = None
        """The version of the Lease that was last seen marked, and since when."""

    async def win(self) -> None:
        while True:
            self._confirmed_at = time.monotonic()
            try:
                if await self._try_to_win():
                    log.info("active: holding Lease %s/%s", self._namespace, self._name)
                    return
            except ApiError as error:
                if error.status in (403, 404):
                    raise
                if error.status != 409:
                    log.warning("cannot read Lease %s: %s", self._name, error)
            await asyncio.sleep(_POLL_SECONDS)

    async def hold(self) -> None:
        """Raises as soon as another operator might be active."""
        cause = "the API server does not answer"
        with contextlib.suppress(TimeoutError):
            while True:
                async with asyncio.timeout(
                    self._confirmed_at + _GIVE_UP_SECONDS - time.monotonic()
                ):
                    await asyncio.sleep(_POLL_SECONDS)
                    asked_at = time.monotonic()
                    try:
                        if not await self._confirm():
                            cause = "it was taken over or deleted"
                            break
                        self._confirmed_at = asked_at
                    except ApiError as error:
                        cause = str(error)
        raise BreakevenError(f"lost Lease {self._namespace}/{self._name}: {cause}")

    async def resign(self) -> None:
        """Lets a standby take over at once."""
        with contextlib.suppress(ApiError, TimeoutError):
            async with asyncio.timeout(_POLL_SECONDS):
                lease = await self._api.get(self._path)
                if lease and _holder(lease) == self._identity:
                    await self._update(lease, mark=None, spec={"holderIdentity": None})

    async def _try_to_win(self) -> bool:
        lease = await self._api.get(self._path)
        if lease is None:
            if self._marked:  # its holder needs time to notice that it has gone
                self._marked = None
                await asyncio.sleep(TAKEOVER_SECONDS)
                return False
            body = LEASE.new({"name": self._name}, spec=self._claim())
            await self._api.create(LEASE.path(self._namespace), body)
            return True
        if _holder(lease) not in (None, self._identity):
            if not self._marked:
                log.info("standing by: %s holds Lease %s", _holder(lease), self._name)
            if not _is_marked(lease):
                lease = await self._update(lease, mark=self._identity, spec={})
            version = lease["metadata"]["resourceVersion"]
            if not self._marked or self._marked[0] != version:
                self._marked = version, time.monotonic()
            if time.monotonic() - self._marked[1] < TAKEOVER_SECONDS:
                return False
        await self._update(lease, mark=None, spec=self._claim())
        return True

    async def _confirm(self) -> bool:
        lease = await self._api.get(self._path)
        if lease is None or _holder(lease) != self._identity:
            return False
        if _is_marked(lease):
            await self._update(lease, mark=None, spec=self._claim())
        return True

    async def _update(self, lease: Object, mark: str | None, spec: Object) -> Object:
        """Fails with a conflict if the Lease has changed since it was read."""
        version = lease["metadata"]["resourceVersion"]
        metadata = {"resourceVersion": version, "annotations": {_MARK: mark}}
        return await self._api.merge(self._path, {"metadata": metadata, "spec": spec})

    def _claim(self) -> Object:
        return {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": TAKEOVER_SECONDS,
            "renewTime": datetime.now(UTC).isoformat(timespec="microseconds"),
        }


def _holder(lease: Object) -> str | None:
    return lease["spec"].get("holderIdentity") or None


def _is_marked(lease: Object) -> bool:
    return _MARK in lease["metadata"].get("annotations", {})
