"""Logging in, with a kubeconfig as people have them."""

from breakeven_operator.kinds import LEASE
from tests.support.kubernetes.processes import breakeven, free_ports


def test_with_no_flags_the_kubeconfig_at_home_is_used_even_inside_a_pod(cluster, model, tmp_path):
    kubeconfig = tmp_path / ".kube/config"
    kubeconfig.parent.mkdir()
    kubeconfig.write_text(cluster.kubectl("config", "view", "--flatten"))
    assert "client-key-data" in kubeconfig.read_text()
    [port] = free_ports(1)
    in_a_pod = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(port)}
    env = {**cluster.env, **in_a_pod, "HOME": str(tmp_path)}
    del env["KUBECONFIG"]

    with breakeven(tmp_path / "operator.log", "operator", env=env) as operator:
        model.apply().wait_for("Ready", "Serving")

        assert cluster.get(LEASE, "default", "breakeven-operator")["spec"]["holderIdentity"]
        assert operator.stop() == 0
