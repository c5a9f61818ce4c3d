import json

import pytest

from breakeven_core.errors import ConfigError
from breakeven_core.manifest import read_models

CLEAN = """\
apiVersion: breakeven.dev/v1alpha1
kind: ServedModel
metadata:
  name: chat
spec:
  model: org/model
  replicas: 2
  caching:
    minDwell: 1m
"""
SECRET = "apiVersion: v1\nkind: Secret\nmetadata: {name: hub}\n"


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "model.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_models(path)

    return read


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "  # é\n").rstrip(),
        f"---\n---\n# nothing\n---\n{CLEAN}---\n{SECRET}...\n",
        CLEAN + "  engine:\n    # dtype: float32\nstatus: {fromALaterRelease: 1}\n",
        CLEAN.replace("  name: chat", "  name: chat\n  labels: {team: search}"),
    ],
)
def test_a_file_as_users_save_it_reads_like_a_clean_one(read, saved):
    assert read(saved) == read(CLEAN)


def test_what_kubectl_get_prints_can_be_served(read):
    models = read(CLEAN)
    items = [model.model_dump(mode="json") for model in models]
    assert read(json.dumps({"apiVersion": "v1", "kind": "List", "items": items})) == models


def test_every_document_is_a_model(read):
    models = read(CLEAN + "---\n" + CLEAN.replace("chat", "code"))
    assert [(model.metadata.name, model.spec.replicas) for model in models] == [
        ("chat", 2),
        ("code", 2),
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("replicas", "replica", "line 7: spec.replica is not a field; did you mean replicas?"),
        ("  model:", "  modle:", "line 6: spec.modle is not a field; did you mean model?"),
        ("minDwell", "min_dwell", "spec.caching.min_dwell is not a field; did you mean minDwell?"),
        ("    minDwell", "  minDwell", "did you mean spec.caching.minDwell?"),
        ("minDwell: 1m", "colour: red", "choose from mode, objective, window, minDwell"),
        ("1m", "60", "line 9: spec.caching.minDwell is 60: should be a duration such as 30s"),
        ("1m", "1 minute", "should be a duration"),
        ("minDwell: 1m", "mode: auto", "should be 'Auto', 'Always' or 'Never'"),
        ("\n    minDwell: 1m", " off", "spec.caching is False: should hold fields, such as mode"),
        ("  model: org/model\n", "", "line 5: spec.model is required"),
        ("replicas: 2", "replicas: -1", "spec.replicas is -1: should be greater than or equal"),
        ("replicas: 2", "revision: 1.10", "should be text: put it in quotes"),
        ("replicas: 2", "model: other", "line 7: 'model' is given twice"),
        ("ServedModel", "ServeModel", "line 2: kind is 'ServeModel': should be 'ServedModel'"),
        ("  replicas", "\treplicas", "line 7: not valid YAML"),
        ("org/model", "!!python/object/apply:os.getpid []", "line 6: not valid YAML"),
        ("kind: ", "kind:\xa0", "replace the file's non-breaking spaces"),
        ("org/model", "2027-13-01", "not valid YAML"),
        ("org/model", "!!bool maybe", "a value does not fit its !! tag"),
        ("org/model", "!!timestamp soon", "a value does not fit its !! tag"),
        ("replicas: 2", "gpus: 2", "line 5: gpus above 1 needs runtime: VLLM"),
        ("replicas: 2", "runtime: vllm", "should be 'Breakeven' or 'VLLM'"),
        ("replicas: 2", "runtime: VLLM\n  pinnedPrefixes: [Hi]", "pinnedPrefixes needs runtime"),
        (
            "replicas: 2",
            "runtime: VLLM\n  vllm: {args: [--por=1]}",
            "line 8: vllm.args may not",
        ),
        ("replicas: 2", "runtime: VLLM\n  vllm: {args: [-tp, 2]}", "args[1] is 2: should be text"),
        ("replicas: 2", "vllm: {arg: []}", "spec.vllm.arg is not a field; did you mean args?"),
        ("name: chat", "name: ''", "metadata.name is empty"),
        ("replicas: 2", "resources: {limits: {cpu: 0.5}}", "cpu is 0.5: should be a quantity"),
        ("replicas: 2", "resources: {limits: {memory: 8GB}}", "is '8GB': should be a quantity"),
    ],
)
def test_a_mistake_gets_one_message_with_its_line_and_fix(read, old, new, message):
    with pytest.raises(ConfigError) as raised:
        read(CLEAN.replace(old, new))
    assert message in str(raised.value)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no document with `kind: ServedModel`"),
        (SECRET, "no document with `kind: ServedModel`"),
        ("- a\n- b\n", "a manifest starts with"),
        (CLEAN + CLEAN, "put `---` between documents"),
        (CLEAN + "---\n" + CLEAN, "two ServedModels are served as 'chat'"),
        (CLEAN.encode() + b"# caf\xe9\n", "not text in UTF-8"),
        ("[" * 5000, "nested too deeply"),
        ("a: &a [*a, *a]", "check its aliases"),
        ("#" * (2 << 20), "over 1 MiB"),
    ],
    ids=range(9),
)
def test_a_file_that_is_no_manifest_is_refused_with_the_cause(read, content, message):
    with pytest.raises(ConfigError, match=message):
        read(content)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"cannot read .*absent\.yaml: No such file"):
        read_models(tmp_path / "absent.yaml")
