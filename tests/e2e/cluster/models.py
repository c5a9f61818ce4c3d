"""Installing the operator, and looking at the models that it serves."""

import httpx
import openai

from breakeven_core import protocol
from breakeven_operator.kinds import Kind
from tests.e2e.cluster.clients import client_of
from tests.support.kubernetes import images

NAMESPACE = "models"
PATIENCE = 300
SMALL = {
    "resources": {"requests": {"cpu": "50m"}, "limits": {"cpu": 1, "memory": "2Gi"}},
    "engine": {"kvCacheTokens": 16384},
    "caching": {"window": "4s", "minDwell": "0s"},
}


def install(cluster, *values):
    values = (f"image.registry={images.REGISTRY}", *values)
    cluster.install_chart("--wait", *(f"--set={value}" for value in values))


def claim(cluster, name, folder):
    room = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
    size = {"storage": "1Gi"}
    volume = {**room, "capacity": size, "hostPath": {"path": str(folder)}}
    request = {**room, "resources": {"requests": size}, "volumeName": name}
    cluster.apply(
        Kind("PersistentVolume", "v1", "").new({"name": name}, spec=volume),
        Kind("PersistentVolumeClaim", "v1", "").new(
            {"name": name, "namespace": NAMESPACE}, spec=request
        ),
    )
    return {"claimName": name}


def answers(model, key):
    try:
        with client_of(model, key) as client:
            return client.models.with_raw_response.list().status_code
    except openai.APIError as error:
        return getattr(error, "status_code", None)


def engine_token(model):
    return model.cluster.secret(NAMESPACE, f"{model.name}-engine-token")["token"]


def ask_engine(pod, path, token):
    url = f"http://{pod['status']['podIP']}:8000{path}"
    return httpx.get(url, headers={"Authorization": f"Bearer {token}"}, trust_env=False)


def caches(model, enabled):
    """Whether the status and every engine agree on this mode."""
    token = engine_token(model)
    states = [ask_engine(pod, protocol.STATE_PATH, token).json() for pod in model.pods("engine")]
    return {model.status["caching"]["enabled"], *(state["caching"] for state in states)} == {
        enabled
    }
