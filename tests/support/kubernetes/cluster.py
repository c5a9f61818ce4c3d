"""A running cluster as its administrator uses it: kubectl and Helm to act, plain HTTP to look."""

import base64
import json
import os
import ssl
import subprocess
import uuid

import httpx

from breakeven_operator.kinds import SECRET
from tests.support.kubernetes import tools

CHART = tools.ROOT / "charts/breakeven"


def write_kubeconfig(path, server, authority, user):
    cluster = {"server": server, "certificate-authority": str(authority)}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": user}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    path.touch(0o600)
    path.write_text(json.dumps(config))
    return path


class CommandFailed(Exception):
    pass


class Cluster:
    def __init__(self, kubeconfig):
        self.folder = kubeconfig.parent
        config = json.loads(kubeconfig.read_text())
        cluster, user = config["clusters"][0]["cluster"], config["users"][0]["user"]
        self.server, self.authority = cluster["server"], cluster["certificate-authority"]
        self.tls = ssl.create_default_context(cafile=self.authority)
        self.tls.load_cert_chain(user["client-certificate"], user["client-key"])
        self.http = httpx.Client(base_url=self.server, verify=self.tls, trust_env=False, timeout=60)
        programs = [tools.from_conda_forge(tools.CONTROL_PLANE) / "bin", tools.helm().parent]
        homes = ["KUBECACHEDIR", "HELM_CACHE_HOME", "HELM_CONFIG_HOME", "HELM_DATA_HOME"]
        self.env = {
            **os.environ,
            **dict.fromkeys(homes, str(self.folder / "home")),
            "KUBECONFIG": str(kubeconfig),
            "PATH": os.pathsep.join([*map(str, programs), os.environ["PATH"]]),
        }

    def run(self, *command, stdin=None):
        done = subprocess.run(
            list(map(str, command)),
            input=stdin,
            env=self.env,
            cwd=tools.ROOT,
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise CommandFailed(done.stderr + done.stdout)
        return done.stdout

    def kubectl(self, *arguments, stdin=None):
        return self.run("kubectl", *arguments, stdin=stdin)

    def install_chart(self, *options, release="breakeven", namespace="breakeven"):
        where = ["--namespace", namespace, "--create-namespace"]
        return self.run("helm", "upgrade", "--install", release, CHART, *where, *options)

    def apply(self, *objects):
        return self.kubectl("apply", "--filename=-", stdin="\n".join(map(json.dumps, objects)))

    def create_namespace(self, name, on_node=None):
        """It refuses pods that do not meet the `restricted` security level."""
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        placement = {"scheduler.alpha.kubernetes.io/node-selector": f"test={on_node}"}
        metadata = {"name": name, "labels": labels, "annotations": placement if on_node else {}}
        self.create("/api/v1/namespaces", {"metadata": metadata})
        return name

    def answers(self, path):
        try:
            return self.http.get(path).is_success
        except httpx.TransportError:
            return False

    def get(self, kind, namespace, name):
        """An empty object if there is none."""
        reply = self.http.get(kind.path(namespace, name))
        return {} if reply.status_code == 404 else _checked(reply)

    def list(self, kind, namespace, selector=""):
        reply = self.http.get(kind.path(namespace), params={"labelSelector": selector})
        return _checked(reply)["items"]

    def create(self, path, body):
        return _checked(self.http.post(path, json=body))

    def patch(self, path, patch):
        headers = {"Content-Type": "application/merge-patch+json"}
        return _checked(self.http.patch(path, json=patch, headers=headers))

    def delete(self, path, **options):
        return _checked(self.http.delete(path, params=options))

    def secret(self, namespace, name):
        entries = self.get(SECRET, namespace, name)["data"]
        return {key: base64.b64decode(value).decode() for key, value in entries.items()}

    def operator_kubeconfig(self, release="breakeven", namespace="breakeven", server=None):
        """One that has the rights that the chart gives the operator, and no others."""
        token = self.kubectl("create", "token", f"{release}-operator", "--namespace", namespace)
        path = self.folder / f"{release}-{uuid.uuid4().hex}.kubeconfig"
        return write_kubeconfig(
            path, server or self.server, self.authority, {"token": token.strip()}
        )

    def audited_writes(self):
        """Every write that a service account outside kube-system has asked for."""
        lines = (self.folder / "audit.log").read_text().split("\n")[:-1]
        return list(map(json.loads, lines))


def _checked(reply):
    assert reply.is_success, reply.text
    return reply.json()
