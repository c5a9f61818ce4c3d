"""The chart, with real Helm."""

import json
import re
import shutil
from importlib.metadata import version

import pytest
import yaml

from breakeven_operator.kinds import SERVED_MODEL
from tests.support.kubernetes.cluster import CHART, CommandFailed
from tests.support.kubernetes.deployed import Deployed
from tests.support.kubernetes.pretend_node import PretendNode
from tests.support.kubernetes.processes import eventually
from tests.support.kubernetes.tools import ROOT


def rendered(cluster, **values):
    text = cluster.run("helm", "template", "be", CHART, "--values=-", stdin=json.dumps(values))
    return {each["kind"]: each for each in yaml.safe_load_all(text) if each}


def may(cluster, user, *action):
    try:
        return cluster.kubectl("auth", "can-i", f"--as={user}", *action).strip() == "yes"
    except CommandFailed as refusal:
        assert "no" in str(refusal).split()
        return False


def test_the_chart_passes_helms_linter_and_has_the_packages_version(cluster):
    assert "0 chart(s) failed" in cluster.run("helm", "lint", "--strict", CHART)
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == version("breakeven")


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"replica": 2}, "replica"),
        ({"namespaces": "team-a"}, "namespaces"),
        ({"image": {"registry": "https://registry.example.com"}}, "registry"),
        ({"gateway": {"routes": [{"model": "llama", "namespace": "a"}]}}, "parentRefs"),
    ],
)
def test_wrong_values_are_refused_by_name(cluster, values, named):
    with pytest.raises(CommandFailed, match=named):
        rendered(cluster, **values)


def test_a_route_leads_to_the_models_service_and_exposes_only_the_api(cluster):
    route = {"model": "llama-3.1", "namespace": "a", "hostnames": ["llm.example.com"]}
    gateway = {"parentRefs": [{"name": "public"}], "routes": [route]}

    [rule] = rendered(cluster, gateway=gateway)["HTTPRoute"]["spec"]["rules"]

    assert rule["backendRefs"] == [{"name": "llama-3-1", "port": 8000}]
    assert rule["matches"] == [{"path": {"type": "PathPrefix", "value": "/v1"}}]


def test_the_rendered_install_is_accepted(cluster):
    install = ROOT / "manifests/install.yaml"
    assert "breakeven-operator" in cluster.kubectl("apply", "--dry-run=server", "-f", install)


def test_the_operator_has_no_right_beyond_its_job(cluster):
    operator = "system:serviceaccount:breakeven:breakeven-operator"
    assert may(cluster, operator, "create", "deployments")
    for action in ("list secrets", "create pods", "patch servedmodels", "list nodes", "get leases"):
        assert not may(cluster, operator, *action.split()), action


def test_a_namespaces_editors_may_serve_models_but_not_forge_their_status(cluster, model):
    model.kubectl("create", "rolebinding", "editor", "--clusterrole=edit", "--user=editor")
    there = f"--namespace={model.namespace}"

    eventually(lambda: may(cluster, "editor", "create", "servedmodels", there))
    assert not may(cluster, "editor", "patch", "servedmodels", "--subresource=status", there)


def test_an_operator_for_listed_namespaces_serves_those_and_can_touch_no_other(
    cluster, start_operator, model
):
    values = [f"namespaces={{{model.namespace}}}", "crds.install=false", "rbac.aggregate=false"]
    cluster.install_chart(*(f"--set={value}" for value in values), release="team")
    flags = [f"--namespace={model.namespace}", "--lease-name=team-operator"]
    with PretendNode(cluster, "elsewhere"), start_operator(*flags, release="team") as operator:
        other = Deployed(cluster, "elsewhere", "llama", model="m").apply()

        model.apply().wait_for("Ready", "Serving")

        assert "status" not in other.child(SERVED_MODEL)
        user = "system:serviceaccount:breakeven:team-operator"
        assert not may(cluster, user, "get", "secrets", "--namespace=elsewhere")
        assert operator.stop() == 0
        assert "ERROR" not in operator.output
    cluster.delete(other.path)
    cluster.run("helm", "uninstall", "team", "--namespace=breakeven")


def test_an_upgrade_updates_the_crds_and_an_older_operator_harms_nothing(
    cluster, start_operator, model, tmp_path
):
    chart = shutil.copytree(CHART, tmp_path / "chart")
    crds = chart / "files/crds.yaml"
    crds.write_text(re.sub(r"( +- )Surge\n", r"\1Surge\n\1Future\n", crds.read_text()))
    with start_operator() as operator:
        pods = model.apply().settle().lifetimes()

        cluster.run("helm", "upgrade", "breakeven", chart, "--namespace=breakeven")
        eventually(lambda: model.apply(rollout="Future"), retrying=CommandFailed)

        model.wait_for("Degraded", "InvalidSpec", saying="spec.rollout")
        model.wait_for("Ready", "Serving")
        assert model.lifetimes() == pods
        assert operator.stop() == 0
    cluster.install_chart()


def test_models_outlive_an_uninstall_and_a_reinstall_restarts_nothing(
    cluster, start_operator, model
):
    with start_operator() as operator:
        pods = model.apply().settle().lifetimes()
        keys = cluster.secret(model.namespace, "llama-api-keys")
        assert operator.stop() == 0

    cluster.run("helm", "uninstall", "breakeven", "--namespace=breakeven", "--wait")
    model.apply(caching={"window": "1m"})
    cluster.install_chart()

    with start_operator() as operator:
        assert model.settle().lifetimes() == pods
        assert cluster.secret(model.namespace, "llama-api-keys") == keys
        assert operator.stop() == 0
    assert "created" not in operator.output
    assert "updated" not in operator.output
