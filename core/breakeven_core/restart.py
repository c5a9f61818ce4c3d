"""A toggle as a rolling restart, for engines that cannot toggle live. Pure.

The decision says whether a restart would be repaid. These rules say whether it may begin, and when
it is given up. All that they remember is in the status, so they outlive the process that runs them.
A backend's part is to replace each engine whose mode is not `caching.enabled`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple

from breakeven_core.resources import CachingStatus, RestartStatus

RETRY_AFTER = timedelta(hours=6)


class Replica(NamedTuple):
    caching: bool
    """The mode that it was started in."""
    ready: bool
    failure: str = ""
    """Why it will not get ready."""


@dataclass(frozen=True, slots=True)
class Replicas:
    """A model's engines as their backend sees them, without those that are leaving."""

    each: Sequence[Replica]
    patience_seconds: float
    """How long a toggle may go without one more engine getting ready."""
    rolling: bool = False
    """They are being replaced for another reason."""
    start_seconds: float | None = None
    """How long one took to get ready, which is what its restart costs."""


class Course(NamedTuple):
    enabled: bool
    restart: RestartStatus | None
    hindrance: tuple[str, str] | None = None
    """Why the mode is not the wanted one: a reason and a message."""


def may_stop_first(ready: int) -> bool:
    """With no room for an extra engine, whether a toggle may stop one of those that are ready."""
    return ready > 1


def steer(
    status: CachingStatus,
    wanted: bool,
    replicas: Replicas,
    now: datetime,
    *,
    fixed: bool = False,
    paused: bool = False,
) -> Course:
    """The mode that engines should have now. `fixed`: the spec asks for `wanted`, not `Auto`."""
    enabled, restart = status.enabled, status.restart
    if restart and restart.phase == "Rolling":
        if paused:
            return Course(enabled, restart.model_copy(update={"time": None}))
        enabled, restart = _follow(enabled, restart, replicas, now)
    if restart and restart.phase == "Rolling":
        waiting = "Restarting", "the last toggle's restart has not ended"
        return Course(enabled, restart, None if wanted == enabled else waiting)
    withdrawn = fixed and wanted == status.enabled == enabled
    if restart and restart.time and now - restart.time < RETRY_AFTER and not withdrawn:
        return Course(enabled, restart, ("RolledBack", _rolled_back(restart, enabled)))
    if wanted == enabled:
        return Course(enabled, None)
    if not any(replica.ready for replica in replicas.each):  # there is nothing to go back to
        return Course(wanted, None)
    if replicas.rolling or any(replica.caching != enabled for replica in replicas.each):
        return Course(enabled, None, ("RolloutInProgress", "another rollout must end first"))
    return Course(wanted, RestartStatus(phase="Rolling", time=now))


def _follow(
    enabled: bool, restart: RestartStatus, replicas: Replicas, now: datetime
) -> tuple[bool, RestartStatus | None]:
    new = [replica for replica in replicas.each if replica.caching == enabled]
    ready = sum(replica.ready for replica in new)
    if len(new) == len(replicas.each) and (ready or not new):
        return enabled, None
    failure = next((each.failure for each in new if each.failure and not each.ready), "")
    if not failure and (ready > restart.ready or not restart.time):
        return enabled, RestartStatus(phase="Rolling", time=now, ready=max(ready, restart.ready))
    if not failure and restart.time:
        if (now - restart.time).total_seconds() <= replicas.patience_seconds:
            return enabled, restart
        failure = f"no new engine got ready in {replicas.patience_seconds:.0f} s"
    return not enabled, RestartStatus(phase="RolledBack", time=now, ready=ready, message=failure)


def _rolled_back(restart: RestartStatus, enabled: bool) -> str:
    hours, mode = RETRY_AFTER // timedelta(hours=1), "Always" if enabled else "Never"
    return (
        f"the last toggle was rolled back ({restart.message}), and none is tried for {hours}h, "
        f"or until caching.mode has been set to {mode} and back"
    )
