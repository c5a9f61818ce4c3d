"""The Job that a CacheBenchmark becomes. Pure."""

import math
from importlib.resources import files

from breakeven_core.benchmark import BenchSettings
from breakeven_core.cache_benchmark import CacheBenchmark
from breakeven_core.resources import ServedModel, duration_seconds
from breakeven_operator import pod_parts as parts
from breakeven_operator.kinds import CACHE_BENCHMARK, JOB, NETWORK_POLICY, Object, Owner
from breakeven_operator.pods import engine_host
from breakeven_operator.vllm_pods import vllm_host

JOB_SUFFIX = "bench"

_MODEL_FILE = "/etc/breakeven/model.json"
_RELAY = files("breakeven_operator").joinpath("vllm_relay.py").read_text("utf-8")
_SERVING_ONLY = dict.fromkeys(
    ("startupProbe", "readinessProbe", "livenessProbe", "lifecycle", "ports")
)
# A benchmark's random prompts would push real ones out of the tiers that outlive it.
_LASTING_TIERS = {"disk_cache_path", "disk_cache_size", "shared_cache_url"}


def job(
    benchmark: CacheBenchmark, model: ServedModel, image: str, installation: parts.Installation
) -> Object:
    """Its pod is an engine's but for the labels, so no router or Service ever finds it."""
    owner, spec = Owner.of(CACHE_BENCHMARK, benchmark.metadata), model.spec
    relay: Object = {}
    if spec.runtime == "VLLM":
        main, host, relay = "adapter", vllm_host(spec, image, installation), _relay()
    else:
        main, host = "engine", engine_host(spec, image)

    needed = {"model", "revision", "runtime", "vllm", "gpus", "engine"}
    manifest = model.model_dump_json(
        include={"api_version": True, "kind": True, "metadata": {"name"}, "spec": needed},
        exclude={"spec": {"engine": _LASTING_TIERS}},
        exclude_defaults=True,
    )
    settings = BenchSettings.model_validate(benchmark.spec.model_dump(), extra="ignore")
    arguments = ["bench", "-f", _MODEL_FILE, "--summary=/dev/termination-log"]
    template = parts.combined(
        parts.finished(host, spec, owner.labels("benchmark")),
        relay,
        parts.text_file(main, "served-model", _MODEL_FILE, manifest),
        parts.for_container(main, args=arguments + settings.as_flags(), **_SERVING_ONLY),
        # With the engines' priority it could preempt another model's.
        {"spec": {"restartPolicy": "Never", "priorityClassName": None, "priority": None}},
    )
    fields = {
        "backoffLimit": 0,
        "activeDeadlineSeconds": max(math.ceil(duration_seconds(benchmark.spec.deadline)), 1),
        "template": _ending_with(main, template),
    }
    return JOB.new(owner.child_metadata(JOB_SUFFIX, "benchmark"), spec=fields)


def fence(owner: Owner) -> Object:
    """Nothing needs to reach the pod, and vLLM's ranks may meet on a port that is open to all."""
    spec = {"podSelector": {"matchLabels": owner.selector("benchmark")}, "policyTypes": ["Ingress"]}
    return NETWORK_POLICY.new(owner.child_metadata(JOB_SUFFIX, "benchmark"), spec=spec)


def _relay() -> Object:
    path = "/etc/breakeven/relay.py"
    return parts.combined(
        parts.text_file("engine", "vllm-relay", path, _RELAY, 0o555),
        parts.text_file("adapter", "vllm-relay", "/usr/local/bin/vllm", _RELAY, 0o555),
        parts.for_container(
            "engine", command=["python3", path], args=["--listen"], **_SERVING_ONLY
        ),
    )


def _ending_with(main: str, template: Object) -> Object:
    """Other containers become sidecars, or they would hold the GPU until the deadline."""
    first, *others = sorted(template["spec"]["containers"], key=lambda c: c["name"] != main)
    sidecars = [{**container, "restartPolicy": "Always"} for container in others]
    pod = parts.combined(template["spec"], {"initContainers": sidecars} if sidecars else {})
    return {**template, "spec": {**pod, "containers": [first]}}
