"""What `kubectl apply` and `kubectl explain` make of the resources."""

import re

import pytest

from breakeven_core.manifest import read_models
from breakeven_operator.crds import definitions
from breakeven_operator.kinds import CACHE_BENCHMARK, SERVED_MODEL
from tests.support.generated_files import generated_files
from tests.support.kubernetes.cluster import CommandFailed
from tests.support.kubernetes.tools import ROOT

VLLM = {"runtime": "VLLM"}


def test_the_generated_files_are_current():
    for path, text in generated_files():
        assert path.read_text() == text, f"{path.name} is out of date: run `make generate`"


@pytest.mark.parametrize(
    ("name", "spec", "named"),
    [
        ("llama", {"model": None}, "spec.model: Required value"),
        ("llama", {"replica": 2}, 'unknown field "spec.replica"'),
        ("llama", {"replicas": -1}, "spec.replicas"),
        ("llama", {"caching": {"mode": True}}, "spec.caching.mode"),
        ("llama", {"caching": {"window": "5 minutes"}}, "spec.caching.window"),
        ("llama", {"engine": {"blockSize": 17}}, "spec.engine.blockSize"),
        ("llama", {"engine": {"gpuMemoryUtilization": 0}}, "spec.engine.gpuMemoryUtilization"),
        ("llama", {"resources": {"limits": {"memory": "8GB"}}}, "spec.resources.limits.memory"),
        ("llama", {"resources": {"requests": {"cpu": 2}, "limits": {"cpu": "500m"}}}, "above its"),
        ("llama", {"router": {"replicas": 0}}, "spec.router.replicas"),
        ("llama", {"hub": {"offline": True}}, "needs a modelVolume"),
        ("llama", {"servedNames": [""]}, "spec.servedNames"),
        ("llama", {"startupTimeout": "0s"}, "startupTimeout must be above"),
        ("llama", {"tolerations": [{"effect": "NoSchedule"}]}, "needs a key"),
        ("llama", {"router": {"tolerations": [{"operator": "Exists", "value": "a"}]}}, "no value"),
        ("llama", {"gpus": 2}, "gpus above 1 needs runtime: VLLM"),
        ("llama", {"vllm": {"args": ["--enforce-eager"]}}, "vllm needs runtime: VLLM"),
        ("llama", {**VLLM, "pinnedPrefixes": ["Be kind."]}, "pinnedPrefixes needs runtime: Br"),
        ("llama", {**VLLM, "engine": {"diskCacheSize": "1Gi"}}, "diskCacheSize needs runtime: Br"),
        ("llama", {**VLLM, "vllm": {"args": ["--api_key=1"]}}, "the router checks the keys"),
        ("llama", {**VLLM, "model": "/opt/model"}, "a path needs a modelVolume"),
        ("llama", {"caching": {"tax": 11}}, "spec.caching.tax"),
        ("llama", {"engine": {"diskCachePath": "/cache"}}, "needs a diskCacheVolume"),
        ("llama", {"sharedCacheSecret": {"name": "store"}}, "needs engine.sharedCacheUrl"),
        ("llama", {"pinnedPrefixes": ["x" * 100_001] * 2}, "200,000 bytes in all"),
        ("7b-model", {}, "must start with a letter"),
        ("x" * 57, {}, "at most 56 characters"),
    ],
)
def test_a_bad_model_is_refused_with_the_cause(cluster, name, spec, named):
    model = SERVED_MODEL.new({"name": name, "namespace": "default"}, spec={"model": "m", **spec})

    with pytest.raises(CommandFailed, match=named):
        cluster.apply(model)


def test_a_benchmark_cannot_be_changed(cluster, node):
    metadata = {"name": "trial", "namespace": node.name}
    cluster.apply(CACHE_BENCHMARK.new(metadata, spec={"servedModel": "llama"}))

    with pytest.raises(CommandFailed, match="runs once"):
        cluster.apply(CACHE_BENCHMARK.new(metadata, spec={"servedModel": "llama", "rounds": 9}))


def test_every_example_is_accepted(cluster):
    examples = ROOT / "manifests/examples"

    accepted = cluster.kubectl("apply", "--dry-run=server", "--filename", examples).splitlines()

    assert len(accepted) >= len(list(examples.iterdir()))


def test_the_migration_guides_manifest_is_accepted(cluster):
    [manifest] = re.findall(
        r"```yaml\n(.*?)```", (ROOT / "docs/migrating.md").read_text(), re.DOTALL
    )

    assert "qwen-next" in cluster.kubectl("apply", "--dry-run=server", "-f-", stdin=manifest)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_up_reads_a_file_saved_on_windows_as_the_cluster_does(cluster, tmp_path, encoding):
    examples = [ROOT / f"manifests/examples/{name}.yaml" for name in ("tiers", "vllm-quantized")]
    documents = ["", *(path.read_text() for path in examples), "# nothing\n", ""]
    saved, stored = tmp_path / "saved.yaml", tmp_path / "stored.json"
    saved.write_text("---\n".join(documents), encoding, newline="\r\n")

    stored.write_text(cluster.kubectl("apply", "--dry-run=server", "-f", saved, "-o=json"))

    specs = [[model.spec for model in read_models(path)] for path in (saved, stored)]
    assert specs[0] == specs[1] == [read_models(path)[0].spec for path in examples]


def test_kubectl_explain_documents_every_field(cluster):
    def undocumented(schema, path):
        for name, field in schema.get("items", schema).get("properties", {}).items():
            if not field.get("description") and name != "metadata":
                yield f"{path}.{name}"
            yield from undocumented(field, f"{path}.{name}")

    for definition in definitions():
        schema = definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
        assert not list(undocumented(schema, definition["metadata"]["name"]))
    assert "least time on" in cluster.kubectl("explain", "servedmodel.spec.caching.minDwell")
