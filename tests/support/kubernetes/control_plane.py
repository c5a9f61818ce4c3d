"""etcd, the API server, the controller manager and the scheduler. Any user can run them."""

import contextlib
import json

from tests.support.kubernetes import tools
from tests.support.kubernetes.certificates import Authority
from tests.support.kubernetes.cluster import Cluster, write_kubeconfig
from tests.support.kubernetes.processes import Program, eventually, flags, free_ports

SERVICE_NETWORK, API_SERVICE_ADDRESS = "10.96.0.0/16", "10.96.0.1"

_AUDIT_POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["RequestReceived"],
    "rules": [
        {"level": "None", "userGroups": ["system:serviceaccounts:kube-system"]},
        {
            "level": "Metadata",
            "userGroups": ["system:serviceaccounts"],
            "verbs": ["create", "update", "patch", "delete"],
        },
    ],
}


class ControlPlane(contextlib.ExitStack):
    def __init__(self, folder, address="127.0.0.1"):
        super().__init__()
        self.folder, self.address = folder, address
        self.authority = Authority(folder)
        self._bin = tools.from_conda_forge(tools.CONTROL_PLANE) / "bin"
        self._port, self._etcd_port, self._peer_port = free_ports(3)

    def start(self, prepare=lambda cluster: None):
        """Returns the cluster as its administrator sees it. `prepare` runs before the controllers,
        which take up to 30 s to notice a CRD that comes later."""
        _, signing_key = self.authority.issue("accounts", "CN=accounts")
        cluster = Cluster(self.kubeconfig("admin", "CN=admin,O=system:masters"))
        self._start_api_server(self._start_etcd(), signing_key)
        self._await(cluster, "/readyz")
        prepare(cluster)
        quiet = flags(leader_elect="false", secure_port=0)
        self.run(
            self._bin / "kube-controller-manager",
            *quiet,
            *flags(
                kubeconfig=self.kubeconfig("controllers", "CN=system:kube-controller-manager"),
                use_service_account_credentials="true",
                service_account_private_key_file=signing_key,
                root_ca_file=self.authority.certificate,
                flex_volume_plugin_dir=self.folder / "volume-plugins",
                kube_api_qps=200,
                # Nodes with no kubelet would be declared lost.
                controllers="*,-node-lifecycle-controller",
            ),
        )
        scheduler = self.kubeconfig("scheduler", "CN=system:kube-scheduler")
        self.run(self._bin / "kube-scheduler", *quiet, *flags(kubeconfig=scheduler))
        self._await(cluster, "/api/v1/namespaces/default/serviceaccounts/default")
        return cluster

    def run(self, program, *arguments, env=None):
        log = self.folder / f"{program.name}.log"
        return self.enter_context(Program(log, program, *arguments, env=env))

    def kubeconfig(self, name, subject):
        certificate, key = self.authority.issue(name, subject, addresses=[self.address])
        user = {"client-certificate": str(certificate), "client-key": str(key)}
        server = f"https://{self.address}:{self._port}"
        path = self.folder / f"{name}.kubeconfig"
        return write_kubeconfig(path, server, self.authority.certificate, user)

    def _await(self, cluster, path):
        try:
            eventually(lambda: cluster.answers(path), 180)
        except AssertionError:
            raise RuntimeError(f"the control plane did not start: see {self.folder}") from None

    def _start_etcd(self):
        url, peer = (f"http://127.0.0.1:{port}" for port in (self._etcd_port, self._peer_port))
        settings = flags(
            data_dir=self.folder / "etcd",
            listen_client_urls=url,
            advertise_client_urls=url,
            listen_peer_urls=peer,
            initial_advertise_peer_urls=peer,
            initial_cluster=f"default={peer}",
            unsafe_no_fsync="true",
        )
        self.run(self._bin / "etcd", *settings)
        return url

    def _start_api_server(self, etcd, signing_key):
        addresses = [self.address, API_SERVICE_ADDRESS]
        certificate, key = self.authority.issue("api", "CN=api,O=system:masters", addresses)
        (self.folder / "audit-policy.json").write_text(json.dumps(_AUDIT_POLICY))
        settings = flags(
            etcd_servers=etcd,
            bind_address=self.address,
            advertise_address=self.address,
            secure_port=self._port,
            endpoint_reconciler_type="none" if self.address == "127.0.0.1" else "lease",
            service_cluster_ip_range=SERVICE_NETWORK,
            tls_cert_file=certificate,
            tls_private_key_file=key,
            client_ca_file=self.authority.certificate,
            kubelet_client_certificate=certificate,
            kubelet_client_key=key,
            kubelet_preferred_address_types="InternalIP",
            service_account_issuer="https://kubernetes.default.svc",
            service_account_key_file=signing_key,
            service_account_signing_key_file=signing_key,
            authorization_mode="Node,RBAC",
            enable_admission_plugins="OwnerReferencesPermissionEnforcement,PodNodeSelector",
            disable_admission_plugins="TaintNodesByCondition",
            audit_policy_file=self.folder / "audit-policy.json",
            audit_log_path=self.folder / "audit.log",
        )
        self.run(self._bin / "kube-apiserver", *settings)
