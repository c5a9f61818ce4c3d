"""Why pods are not serving, in words that name the cause."""

from datetime import datetime, timedelta

from breakeven_core.errors import BreakevenError
from breakeven_operator.kinds import Object, condition_of
from breakeven_operator.workloads import age, is_leaving

_MAX_MESSAGE = 1000
# A pod that was killed and came back looks healthy, but will be killed again.
_KILL_SHOWN_FOR = timedelta(minutes=10)
_START_MINUTES = 10  # enough to pull the engine's image
_PULL_FAILURES = {"ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName"}
_CREATION_FAILURES = {"CreateContainerConfigError", "CreateContainerError", "RunContainerError"}


class Problem(BreakevenError):
    """Something for a status condition to report."""

    def __init__(self, reason: str, message: str) -> None:
        self.reason, self.message = reason, message[:_MAX_MESSAGE]
        super().__init__(self.message)


def pod_problem(pod: Object, now: datetime) -> Problem | None:
    if is_leaving(pod):
        return None
    who = f"pod {pod['metadata']['name']}"
    unscheduled = condition_of(pod, "PodScheduled", "False")
    if unscheduled and unscheduled.get("reason") != "SchedulingGated":  # a queue holds it back
        return Problem("Unschedulable", f"{who} fits no node: {unscheduled.get('message')}")
    status = pod["status"]
    # Sidecars come last: they are stopped when the main container ends, and are not the cause.
    containers = status.get("containerStatuses", []) + status.get("initContainerStatuses", [])
    for container in containers:
        if problem := _container_problem(who, container, now):
            return problem
    # A volume that cannot be attached leaves no trace in the pod's status, only an Event.
    scheduled = condition_of(pod, "PodScheduled")
    if (
        scheduled
        and status["phase"] == "Pending"
        and all("waiting" in container.get("state", {}) for container in containers)
        and age(scheduled.get("lastTransitionTime"), now) > timedelta(minutes=_START_MINUTES)
    ):
        return Problem(
            "NotStarted",
            f"{who} has waited over {_START_MINUTES} minutes for a volume, its network or its "
            "image: `kubectl describe pod` says which",
        )
    return None


def eviction_problem(pod: Object, now: datetime) -> Problem | None:
    """For a pod that has failed. Its replacement looks healthy until the same happens to it."""
    status = pod["status"]
    times = [each.get("lastTransitionTime") for each in status.get("conditions", [])]
    last_change = max(filter(None, [*times, status.get("startTime")]), default=None)
    if is_leaving(pod) or "reason" not in status or age(last_change, now) > _KILL_SHOWN_FOR:
        return None
    cause = status.get("message") or status["reason"]
    return Problem("Evicted", f"pod {pod['metadata']['name']} was ended by its node: {cause}")


def _container_problem(who: str, container: Object, now: datetime) -> Problem | None:
    state = container.get("state", {})
    waiting = state.get("waiting", {})
    if waiting.get("reason") in _PULL_FAILURES:
        return Problem("ImagePullFailed", f"{who} cannot pull its image: {waiting.get('message')}")
    if waiting.get("reason") in _CREATION_FAILURES:
        return Problem("StartFailed", f"{who} cannot start: {waiting.get('message')}")
    ended = state.get("terminated") or container.get("lastState", {}).get("terminated")
    if not ended:
        return None
    if ended.get("reason") == "OOMKilled":
        if container["ready"] and age(ended["finishedAt"], now) > _KILL_SHOWN_FOR:
            return None
        advice = "raise its memory limit"
        return Problem("OutOfMemory", f"{who} was killed for running out of memory: {advice}")
    if container["ready"] or state.get("terminated", {}).get("exitCode") == 0:
        return None
    if ended.get("reason") == "StartError":
        return Problem("StartFailed", f"{who} cannot start: {ended.get('message')}")
    # Only our own one-line errors are quoted: the rest of a log is not for everyone who can read
    # the resource.
    for line in reversed(ended.get("message", "").splitlines()):
        if line.startswith("error: "):
            return Problem("StartFailed", f"{who} stopped: {line.removeprefix('error: ')}")
    advice = "`kubectl logs --previous` has its last words"
    return Problem("Crashed", f"{who} exited with code {ended['exitCode']}: {advice}")
