"""How long the operator takes to reconcile many ServedModels, and in how much memory.

    python -m benchmarks.operator_scale [MODELS]

It starts a control plane with no kubelet. At the end each pod is marked ready, at a loopback
address where a stand-in answers the control loop.
"""

import contextlib
import sys
import tempfile
import time
from pathlib import Path

import msgspec
import psutil
from aiohttp import web

from breakeven_core.protocol import STATE_PATH, TRAFFIC_PATH, TrafficPage
from breakeven_operator.kinds import POD, SERVED_MODEL
from breakeven_operator.pod_parts import PORT
from tests.support.kubernetes.control_plane import ControlPlane
from tests.support.kubernetes.pretend_node import PretendNode, running
from tests.support.kubernetes.processes import breakeven, eventually, in_background
from tests.support.scripted_engine import ScriptedEngine

NAMESPACE = "models"


def main(count):
    with tempfile.TemporaryDirectory() as folder, ControlPlane(Path(folder)) as plane:
        cluster = plane.start(lambda cluster: cluster.install_chart("--set=replicas=0"))
        PretendNode(cluster, NAMESPACE, gpus=2 * count)
        env = {**cluster.env, "KUBECONFIG": str(cluster.operator_kubeconfig())}
        for number in range(count):
            model = SERVED_MODEL.new({"name": f"model-{number}"}, spec={"model": "some/model"})
            cluster.create(SERVED_MODEL.path(NAMESPACE), model)

        started = time.monotonic()
        with breakeven(Path(folder) / "operator.log", "operator", env=env) as operator:
            wait_until_reconciled(cluster)
            report(f"start, and create the children of {count} models", started, operator)

            started = time.monotonic()
            for model in cluster.list(SERVED_MODEL, NAMESPACE):
                path = SERVED_MODEL.path(NAMESPACE, model["metadata"]["name"])
                cluster.patch(path, {"spec": {"replicas": 2}})
            wait_until_reconciled(cluster)
            report("scale every model", started, operator)

            eventually(lambda: scheduled_pods(cluster) == 4 * count, 600)
            addresses = start_pods(cluster)
            with in_background(stand_ins(addresses)):
                time.sleep(30)  # the cluster's own controllers catch up
                report(f"{len(addresses)} pods are ready", started, operator)
                started, writes = time.monotonic(), len(cluster.audited_writes())
                time.sleep(60)
                writes = len(cluster.audited_writes()) - writes
                report(f"no traffic, and {writes} writes", started, operator)


def scheduled_pods(cluster):
    time.sleep(2)
    return sum("nodeName" in pod["spec"] for pod in cluster.list(POD, NAMESPACE))


def start_pods(cluster):
    addresses = []
    for number, pod in enumerate(cluster.list(POD, NAMESPACE)):
        addresses.append(address := f"127.77.{number // 250}.{number % 250 + 1}")
        path = POD.path(NAMESPACE, pod["metadata"]["name"])
        cluster.patch(f"{path}/status", running(podIP=address))
    return addresses


@contextlib.asynccontextmanager
async def stand_ins(addresses):
    def answering(body):
        async def answer(_):
            return web.Response(body=body)

        return answer

    app = web.Application()
    app.router.add_get(STATE_PATH, answering(msgspec.json.encode(ScriptedEngine().state)))
    app.router.add_get(TRAFFIC_PATH, answering(msgspec.msgpack.encode(TrafficPage("boot", 1, []))))
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    for address in addresses:
        await web.TCPSite(runner, address, PORT).start()
    yield
    await runner.cleanup()


def wait_until_reconciled(cluster):
    def is_reconciled(model):
        status = model["status"]
        return (
            status["endpoint"] and status["observedGeneration"] == model["metadata"]["generation"]
        )

    def check():
        time.sleep(0.8)  # listing is work for the API server too
        return all(map(is_reconciled, cluster.list(SERVED_MODEL, NAMESPACE)))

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
