"""Runs the commands of docs/deployment.md, from an empty cluster and back to one."""

import json
import re

from tests.e2e.cluster.hub import Hub
from tests.support.kubernetes import images, node
from tests.support.kubernetes.processes import in_background
from tests.support.kubernetes.tools import ROOT

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def commands(*headings):
    sections = re.split(r"^## ", (ROOT / "docs/deployment.md").read_text(), flags=re.MULTILINE)
    by_heading = {section.partition("\n")[0]: section for section in sections}
    blocks = [re.findall(r"```sh\n(.*?)```", by_heading[each], re.DOTALL) for each in headings]
    assert all(blocks)
    return "".join(block for section in blocks for block in section)


def shell(cluster, script):
    return cluster.run(
        "env", f"REGISTRY={images.REGISTRY}", "bash", "-euo", "pipefail", "-c", script
    )


def test_the_guide_leads_to_a_first_answer_and_removes_everything(cluster, model_files):
    script = commands("2. Install the operator", "3. Serve a model", "4. Ask it something")
    with in_background(Hub(node.ADDRESS, MODEL, model_files)) as hub:
        # The one change: this node's Hub is elsewhere.
        mirrored = script.replace(
            f"  model: {MODEL}\n", f"  model: {MODEL}\n  hub: {{endpoint: {hub.url}}}\n"
        )

        output = shell(cluster, mirrored)

    assert re.search(r"^smollm +True +1/1 +On", output, re.MULTILINE)
    [answer] = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    assert answer["choices"][0]["message"]["role"] == "assistant"
    assert answer["usage"]["completion_tokens"] > 0

    shell(cluster, commands("Remove everything"))

    kinds = "crds,clusterroles,clusterrolebindings,namespaces"
    assert "breakeven" not in cluster.kubectl("get", kinds, "--output=name")
    leftovers = "deployments,services,secrets,pdb,networkpolicies"
    assert "smollm" not in cluster.kubectl("get", leftovers, "--output=name")
