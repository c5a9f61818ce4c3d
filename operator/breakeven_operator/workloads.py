"""What a Deployment and its pods are doing, and how a rollout or a node drain may go on."""

import re
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal

from kubernetes.utils.quantity import parse_quantity

from breakeven_operator.kinds import Object, condition_of

# Long enough for a cluster autoscaler to bring a node.
ROOM_WAIT = timedelta(minutes=10)
# Long enough for a benchmark's pod to end, and for the scheduler to try again.
GIVING_WAY_WAIT = timedelta(minutes=2)
# The scheduler's words for conflicts that end when a sibling pod leaves.
_SIBLING_CONFLICTS = ("anti-affinity rules", "free ports")


def is_ready(pod: Object) -> bool:
    return not is_leaving(pod) and condition_of(pod, "Ready") is not None


def is_leaving(pod: Object) -> bool:
    return "deletionTimestamp" in pod["metadata"]


def age(time: str | None, now: datetime) -> timedelta:
    return now - datetime.fromisoformat(time) if time else timedelta()


def lacking(pod: Object) -> list[str]:
    """The resources for want of which the scheduler finds no node."""
    unscheduled = condition_of(pod, "PodScheduled", "False") or {}
    return re.findall(r"Insufficient ([\w./-]*\w)", unscheduled.get("message", ""))


def request(pod: Object, resource: str) -> Decimal:
    """Of a pod, or of a template, in which a limit is not yet copied to the request."""
    sidecars = [each for each in pod["spec"].get("initContainers", []) if "restartPolicy" in each]
    asked = [each.get("resources", {}) for each in pod["spec"]["containers"] + sidecars]
    sizes = [each.get("limits", {}) | each.get("requests", {}) for each in asked]
    return sum((parse_quantity(each.get(resource, 0)) for each in sizes), Decimal())


def url_of(pod: Object) -> str | None:
    address = pod["status"].get("podIP")
    ports = [port for each in pod["spec"]["containers"] for port in each.get("ports", [])]
    port = next((port["containerPort"] for port in ports if port.get("name") == "http"), None)
    if not address or not port:
        return None
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"


@dataclass(frozen=True, slots=True)
class Workload:
    """The engines or the routers of one model."""

    component: str
    replicas: int
    deployment: Object | None
    pods: list[Object]
    """Those that have not ended."""
    ended_pods: list[Object]
    room_may_come: bool = False
    """A benchmark may be about to give way."""

    @property
    def ready(self) -> int:
        return sum(map(is_ready, self.pods))

    @property
    def progress(self) -> Object:
        return self.deployment["status"] if self.deployment else {}

    @property
    def has_old_pods(self) -> bool:
        return bool(self.progress.get("replicas", 0) > self.progress.get("updatedReplicas", 0))

    @property
    def is_observed(self) -> bool:
        """Whether `progress` describes the Deployment's current spec."""
        generation = self.deployment["metadata"]["generation"] if self.deployment else -1
        return bool(self.progress.get("observedGeneration") == generation)

    @property
    def is_settled(self) -> bool:
        counts = ("replicas", "updatedReplicas", "availableReplicas")
        return self.is_observed and all(self.progress.get(n, 0) == self.replicas for n in counts)

    @property
    def has_started(self) -> bool:
        """Paused any earlier, a Deployment would never make its first pods."""
        return bool(self.progress.get("conditions"))

    @property
    def creation_failure(self) -> str:
        """Why the cluster refuses to create pods, such as a quota."""
        failure = self.deployment and condition_of(self.deployment, "ReplicaFailure")
        return str(failure["message"]) if failure else ""

    def must_make_room(self, now: datetime) -> bool:
        """Whether the rollout can go on only by stopping an old pod before it starts a new one."""
        if not self.deployment or not self.has_old_pods:
            return False
        if self.deployment["spec"]["strategy"].get("rollingUpdate", {}).get("maxSurge") == 0:
            return True
        if any(_is_draining(pod, now) for pod in self.pods):
            return False
        if self.room_may_come and self._waited(self.deployment, now) < GIVING_WAY_WAIT:
            return False
        return "exceeded quota" in self.creation_failure or any(
            self._would_fit_instead(new, old) for new in self.pods for old in self.pods
        )

    def _waited(self, deployment: Object, now: datetime) -> timedelta:
        """How long the latest pod has gone without a node, or without quota."""
        stuck = [condition_of(pod, "PodScheduled", "False") for pod in self.pods]
        stuck.append(condition_of(deployment, "ReplicaFailure"))
        ages = (age(each.get("lastTransitionTime"), now) for each in stuck if each)
        return min(ages, default=timedelta())

    def _would_fit_instead(self, new: Object, old: Object) -> bool:
        """No pod is stopped for one that could not run anyway, as after a typo in the spec."""
        unscheduled = condition_of(new, "PodScheduled", "False")
        if not unscheduled or "nodeName" not in old["spec"]:
            return False
        verdict = unscheduled.get("message", "")
        freed = [True for conflict in _SIBLING_CONFLICTS if conflict in verdict] + [
            request(old, resource) >= request(new, resource) for resource in lacking(new)
        ]
        if self.replicas > 1:
            return any(freed)
        # The verdict sums up all nodes, so it leaves doubt. The only pod gets the benefit of it.
        staying = new["spec"].get("nodeSelector") == old["spec"].get("nodeSelector")
        return staying and any(freed) and all(freed)


def _is_draining(pod: Object, now: datetime) -> bool:
    """A pod that is still there after its deadline is on a lost node, and will free nothing."""
    return is_leaving(pod) and datetime.fromisoformat(pod["metadata"]["deletionTimestamp"]) > now
