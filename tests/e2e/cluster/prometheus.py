"""A real Prometheus, set up as its operator would from the chart's PodMonitor and rules."""

import json
import re

import httpx
import yaml

from tests.support.kubernetes import tools
from tests.support.kubernetes.cluster import CHART
from tests.support.kubernetes.processes import Program, flags, free_ports


class Prometheus(Program):
    def __init__(self, cluster):
        switches = [
            f"--set=monitoring.{name}=true" for name in ("podMonitor", "alerts", "dashboard")
        ]
        text = cluster.run("helm", "template", CHART, "--set=monitoring.namespace=m", *switches)
        chart = {each["kind"]: each for each in yaml.safe_load_all(text) if each}
        self.dashboard = json.loads(chart["ConfigMap"]["data"]["breakeven.json"])

        rules, settings = cluster.folder / "rules.json", cluster.folder / "prometheus.json"
        rules.write_text(json.dumps(chart["PrometheusRule"]["spec"]))
        scrape = {
            "job_name": "breakeven",
            "kubernetes_sd_configs": [
                {"role": "pod", "kubeconfig_file": cluster.env["KUBECONFIG"]}
            ],
            "relabel_configs": _relabelling(chart["PodMonitor"]["spec"]),
        }
        pace = {"scrape_interval": "2s", "evaluation_interval": "2s"}
        config = {"global": pace, "rule_files": [str(rules)], "scrape_configs": [scrape]}
        settings.write_text(json.dumps(config))

        self._address = f"127.0.0.1:{free_ports(1)[0]}"
        options = {
            "config.file": settings,
            "storage.tsdb.path": cluster.folder / "prometheus",
            "web.listen_address": self._address,
        }
        program = tools.from_conda_forge(tools.PROMETHEUS) / "bin/prometheus"
        super().__init__(cluster.folder / "prometheus.log", program, *flags(**options))

    def ask(self, path, **query):
        reply = httpx.get(f"http://{self._address}/api/v1/{path}", params=query, trust_env=False)
        assert reply.is_success, reply.text
        return reply.json()["data"]

    def query(self, expression):
        return self.ask("query", query=expression)["result"]

    def alerts(self):
        return {
            rule["name"]: rule for group in self.ask("rules")["groups"] for rule in group["rules"]
        }


def _relabelling(monitor):
    def label(name):
        return "__meta_kubernetes_pod_label_" + re.sub(r"\W", "_", name)

    [endpoint], selector = monitor["podMetricsEndpoints"], monitor["selector"]
    wanted = {label(name): value for name, value in selector["matchLabels"].items()}
    wanted |= {
        label(each["key"]): "|".join(each["values"]) for each in selector["matchExpressions"]
    }
    wanted["__meta_kubernetes_pod_container_port_name"] = endpoint["port"]
    return [
        *({"action": "keep", "source_labels": [name], "regex": wanted[name]} for name in wanted),
        {"source_labels": ["__meta_kubernetes_namespace"], "target_label": "namespace"},
        {"source_labels": ["__meta_kubernetes_pod_name"], "target_label": "pod"},
    ]
