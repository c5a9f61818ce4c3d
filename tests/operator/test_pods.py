import json

import pytest

from breakeven_core.cache_benchmark import CacheBenchmark
from breakeven_core.resources import ServedModel
from breakeven_operator.benchmark_job import job
from breakeven_operator.kinds import CACHE_BENCHMARK, SERVED_MODEL
from breakeven_operator.patching import merged
from breakeven_operator.pod_parts import Installation
from breakeven_operator.pods import engine_template, router_template

INSTALLATION = Installation("engine:1", "router:1", "breakeven")
VOLUME = {"modelVolume": {"claimName": "models"}}
TIERS = {
    "engine": {"hostCacheSize": "8Gi", "diskCacheSize": "1Ti", "sharedCacheUrl": "redis://store"},
    "diskCacheVolume": {"claimName": "fast"},
    "sharedCacheSecret": {"name": "store"},
}


def served(**spec):
    return ServedModel.model_validate(
        SERVED_MODEL.new({"name": "m"}, spec={"model": "a/b", **spec})
    )


def pod(template, **spec):
    return template(served(**spec), "token", INSTALLATION)["spec"]


def benchmark_pod(**spec):
    benchmark = CacheBenchmark.model_validate(
        CACHE_BENCHMARK.new({"name": "b"}, spec={"servedModel": "m"})
    )
    return job(benchmark, served(**spec), "engine:1", INSTALLATION)["spec"]["template"]


def model_mounts(pod):
    mounts = pod["containers"][0]["volumeMounts"]
    return ["ro" if each["readOnly"] else "rw" for each in mounts if each["mountPath"] == "/models"]


@pytest.mark.parametrize(
    ("spec", "engine", "router"),
    [
        (VOLUME, ["rw"], []),
        ({**VOLUME, "model": "/models/b"}, ["ro"], ["ro"]),
        ({**VOLUME, "hub": {"offline": True}}, ["ro"], ["ro"]),
    ],
)
def test_routers_mount_the_volume_only_if_the_tokenizer_is_nowhere_else(spec, engine, router):
    assert model_mounts(pod(engine_template, **spec)) == engine
    assert model_mounts(pod(router_template, **spec)) == router


def test_routers_use_the_engines_image_only_if_the_model_is_baked_into_it():
    def router_image(**spec):
        return pod(router_template, image="mine:1", **spec)["containers"][0]["image"]

    assert router_image(model="/opt/model") == "mine:1"
    assert router_image() == router_image(model="/models/b", **VOLUME) == "router:1"


def test_a_limit_below_the_default_request_replaces_that_request():
    engine = pod(engine_template, gpus=0, resources={"limits": {"memory": "1Gi"}})

    expected = {"requests": {"cpu": "1"}, "limits": {"memory": "1Gi"}}
    assert engine["containers"][0]["resources"] == expected


def test_tiers_get_their_volume_and_password_and_their_memory_on_top_of_the_engines():
    sizes = {"requests": {"memory": "4Gi"}, "limits": {"memory": "6Gi"}}
    engine_pod = pod(engine_template, resources=sizes, **TIERS)

    [engine] = engine_pod["containers"]
    assert "--disk-cache-path=/cache" in engine["args"]
    assert {"name": "disk-cache", "mountPath": "/cache", "readOnly": False} in engine[
        "volumeMounts"
    ]
    assert engine_pod["volumes"][-1]["persistentVolumeClaim"]["claimName"] == "fast"
    [password] = [each for each in engine["env"] if each["name"].endswith("CACHE_PASSWORD")]
    assert password["valueFrom"]["secretKeyRef"] == {"name": "store", "key": "password"}
    memory = [engine["resources"][section]["memory"] for section in ("requests", "limits")]
    assert memory == [f"{(4 + 8 + 2) << 10}Mi", f"{(6 + 8 + 2) << 10}Mi"]


def test_a_benchmark_cannot_reach_the_disk_tier_or_the_shared_store():
    template = benchmark_pod(**TIERS)

    manifest = json.loads(template["metadata"]["annotations"]["breakeven.dev/served-model"])
    assert manifest["spec"] == {"model": "a/b", "engine": {"hostCacheSize": "8Gi"}}
    assert not any(word in json.dumps(template) for word in ("fast", "store"))


def test_a_benchmark_has_no_priority_with_which_to_preempt_an_engine():
    urgent = {"spec": {"priorityClassName": "serving"}}

    assert pod(engine_template, podTemplate=urgent)["priorityClassName"] == "serving"
    assert "priorityClassName" not in benchmark_pod(podTemplate=urgent)["spec"]


def test_pinned_prefixes_stay_text_and_are_part_of_the_template():
    prefixes = ['Say "$(HF_TOKEN)" \\ {{ x }}\r\n---\n\t日本語 \U0001f642', "--port=1"]

    template = engine_template(served(pinnedPrefixes=prefixes), "token", INSTALLATION)

    assert (
        json.loads(template["metadata"]["annotations"]["breakeven.dev/pinned-prefixes"]) == prefixes
    )


def test_the_routers_queue_limit_has_a_field():
    router = pod(router_template, router={"maxQueued": 7})
    assert "--max-queued=7" in router["containers"][0]["args"]


def test_a_patch_merges_objects_and_named_items_and_replaces_other_lists():
    base = {"env": [{"name": "A", "value": "1"}, {"name": "B"}], "args": ["x"], "gone": 1}
    patch = {"env": [{"name": "C"}, {"name": "A", "value": "2"}], "args": ["y"], "gone": None}

    assert merged(base, patch) == {
        "env": [{"name": "A", "value": "2"}, {"name": "B"}, {"name": "C"}],
        "args": ["y"],
    }
    assert base["env"][0]["value"] == "1"
