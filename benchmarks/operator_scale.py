"""How long the operator takes to reconcile many ServedModels, and in how much memory.

    python -m benchmarks.operator_scale [MODELS]

It starts a control plane with no node, so pods are created and stay Pending.
"""

import sys
import tempfile
import time
from pathlib import Path

import psutil

from breakeven_operator.kinds import SERVED_MODEL
from tests.support.kubernetes.control_plane import ControlPlane
from tests.support.kubernetes.processes import breakeven, eventually


def main(count):
    with tempfile.TemporaryDirectory() as folder, ControlPlane(Path(folder)) as plane:
        cluster = plane.start(lambda cluster: cluster.install_chart())
        env = {**cluster.env, "KUBECONFIG": str(cluster.operator_kubeconfig())}
        for number in range(count):
            model = SERVED_MODEL.new({"name": f"model-{number}"}, spec={"model": "some/model"})
            cluster.create(SERVED_MODEL.path("default"), model)

        started = time.monotonic()
        with breakeven(Path(folder) / "operator.log", "operator", env=env) as operator:
            wait_until_reconciled(cluster)
            report(f"start, and create the children of {count} models", started, operator)

            started = time.monotonic()
            for model in cluster.list(SERVED_MODEL, "default"):
                path = SERVED_MODEL.path("default", model["metadata"]["name"])
                cluster.patch(path, {"spec": {"engine": {"maxNumSeqs": 8}}})
            wait_until_reconciled(cluster)
            report("change every model", started, operator)

            time.sleep(60)  # the cluster's own controllers catch up
            started, writes = time.monotonic(), len(cluster.audited_writes())
            time.sleep(60)
            report(f"idle, with {len(cluster.audited_writes()) - writes} writes", started, operator)


def wait_until_reconciled(cluster):
    def is_reconciled(model):
        status = model["status"]
        return (
            status["endpoint"] and status["observedGeneration"] == model["metadata"]["generation"]
        )

    def check():
        time.sleep(0.8)  # listing is work for the API server too
        return all(map(is_reconciled, cluster.list(SERVED_MODEL, "default")))

    eventually(check, 600)


def report(step, started, operator):
    process = psutil.Process(operator.process.pid)
    status = Path(f"/proc/{process.pid}/status").read_text()
    peak = int(status.partition("VmHWM:")[2].split()[0]) / 1024
    used = sum(process.cpu_times()[:2])
    took = time.monotonic() - started
    print(f"{step}: {took:.0f} s; so far {used:.1f} s of CPU, peak {peak:.0f} MiB")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 200)
