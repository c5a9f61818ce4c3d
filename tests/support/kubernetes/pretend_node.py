"""A Node with no kubelet. The real scheduler fills it; its pods get ready and end at once."""

import threading
from datetime import UTC, datetime, timedelta

from breakeven_operator.kinds import COMPONENT_LABEL, POD, condition_of
from breakeven_operator.workloads import is_leaving, is_ready


def minutes_ago(minutes):
    return (datetime.now(UTC) - timedelta(minutes=minutes)).strftime("%Y-%m-%dT%H:%M:%SZ")


def running(**status):
    """A patch that makes a pod ready, for longer than any `minReadySeconds`."""
    conditions = [
        {"type": kind, "status": "True", "lastTransitionTime": minutes_ago(1)}
        for kind in ("PodScheduled", "Ready")
    ]
    return {"status": {"phase": "Running", "conditions": conditions, **status}}


class PretendNode:
    """It comes with a namespace of the same name, whose pods can run nowhere else."""

    def __init__(self, cluster, name, gpus=8):
        self._cluster, self.name = cluster, name
        self.starts_pods = True
        self.started = []
        """Every pod that has run here."""
        self.fewest_engines = None
        """The fewest that were running at once, since one was first asked to stop."""
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        cluster.create("/api/v1/nodes", {"metadata": {"name": name, "labels": {"test": name}}})
        cluster.create_namespace(name, on_node=name)
        self.set_gpus(gpus)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join()

    def set_gpus(self, count):
        room = {"cpu": "1000", "memory": "4Ti", "pods": "10000", "nvidia.com/gpu": str(count)}
        patch = {"status": {"capacity": room, "allocatable": room}}
        self._cluster.patch(f"/api/v1/nodes/{self.name}/status", patch)

    def _run(self):
        http, merge = self._cluster.http, {"Content-Type": "application/merge-patch+json"}
        while not self._stop.wait(0.1):
            pods = self._cluster.list(POD, self.name)
            self._count_engines(pods)
            for pod in pods:
                path = POD.path(self.name, pod["metadata"]["name"])
                if is_leaving(pod):
                    http.delete(path, params={"gracePeriodSeconds": 0})
                elif self._may_start(pod):
                    http.patch(f"{path}/status", json=running(), headers=merge)
                    self.started.append(pod)

    def _count_engines(self, pods):
        engines = [pod for pod in pods if pod["metadata"]["labels"][COMPONENT_LABEL] == "engine"]
        if any(map(is_leaving, engines)):
            ready = sum(map(is_ready, engines))
            self.fewest_engines = min(
                ready, ready if self.fewest_engines is None else self.fewest_engines
            )

    def _may_start(self, pod):
        scheduled = condition_of(pod, "PodScheduled")
        return self.starts_pods and scheduled and pod["status"]["phase"] == "Pending"
