import pytest

from breakeven_core.resources import ServedModel
from breakeven_operator.kinds import SERVED_MODEL
from breakeven_operator.patching import merged
from breakeven_operator.pods import Installation, engine_template, router_template

INSTALLATION = Installation("engine:1", "router:1", "breakeven")
VOLUME = {"modelVolume": {"claimName": "models"}}


def pod(template, **spec):
    model = ServedModel.model_validate(
        SERVED_MODEL.new({"name": "m"}, spec={"model": "a/b", **spec})
    )
    return template(model, "token", INSTALLATION)["spec"]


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


def test_a_patch_merges_objects_and_named_items_and_replaces_other_lists():
    base = {"env": [{"name": "A", "value": "1"}, {"name": "B"}], "args": ["x"], "gone": 1}
    patch = {"env": [{"name": "C"}, {"name": "A", "value": "2"}], "args": ["y"], "gone": None}

    assert merged(base, patch) == {
        "env": [{"name": "A", "value": "2"}, {"name": "B"}, {"name": "C"}],
        "args": ["y"],
    }
    assert base["env"][0]["value"] == "1"
