"""When a rollout may stop an engine, and what the rules for a toggle are told of the pods."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

from breakeven_core.resources import CachingStatus, RestartStatus
from breakeven_operator.giving_way import may_free_room
from breakeven_operator.kept_templates import vllm_deployment_parts
from breakeven_operator.kinds import CACHING_LABEL, MANAGED_BY, SERVED_MODEL
from breakeven_operator.model_worker import _parse
from breakeven_operator.toggling import may_make_room, replicas_of
from breakeven_operator.workloads import Workload
from tests.operator.test_pods import INSTALLATION
from tests.operator.test_tax_source import served

NOW = datetime(2027, 1, 1, tzinfo=UTC)


def condition(kind, status="True", seconds=0, **more):
    time = (NOW + timedelta(seconds=seconds)).isoformat()
    return {"type": kind, "status": status, "lastTransitionTime": time, **more}


def pod(state, caching="on", **spec):
    running = {"name": "engine", "state": {"running": {"startedAt": NOW.isoformat()}}}
    return {
        "metadata": {"name": "p", "labels": {CACHING_LABEL: caching}},
        "spec": {"containers": [{"resources": {"limits": {"nvidia.com/gpu": 1}}}], **spec},
        "status": {"phase": "Running", "conditions": [state], "containerStatuses": [running]},
    }


def engines(*pods):
    """One replica, of which all pods but the last have the newest template."""
    nothing = Workload("engine", 1, None, [], [])
    template, notes = vllm_deployment_parts(served(), nothing, "token", INSTALLATION, caching=True)
    deployment = {
        "metadata": {"generation": 1, "annotations": notes},
        "spec": {"template": template, "strategy": {}},
        "status": {"observedGeneration": 1, "replicas": len(pods), "updatedReplicas": 1},
    }
    return replace(nothing, deployment=deployment, pods=list(pods))


def test_no_engine_is_stopped_for_room_that_a_benchmark_is_about_to_give_up():
    waiting = pod(condition("PodScheduled", "False", message="1 Insufficient nvidia.com/gpu."))
    stuck = engines(waiting, pod(condition("Ready"), nodeName="a"))

    assert stuck.must_make_room(NOW)
    assert not replace(stuck, room_may_come=True).must_make_room(NOW)
    assert replace(stuck, room_may_come=True).must_make_room(NOW + timedelta(minutes=3))


def test_only_the_operators_own_benchmarks_may_free_room_and_only_until_they_have_gone():
    def frees(*conditions, labels=MANAGED_BY):
        benchmark = {"metadata": {"labels": labels}, "status": {"conditions": conditions}}
        return may_free_room(benchmark, NOW)

    assert frees() and frees(condition("Failed", reason="GaveWay"))
    assert not frees(labels={}) and not frees(condition("Complete"))
    assert not frees(condition("Failed", seconds=-600, reason="GaveWay"))


def test_a_toggle_spares_the_only_engine_even_when_that_misses_a_probe():
    model, restart = served(), RestartStatus(phase="Rolling")
    model.status.caching = CachingStatus(
        enabled=False,
        recommended=False,
        reason="",
        message="",
        last_transition_time=NOW,
        restart=restart,
    )

    assert not may_make_room(model, engines(pod(condition("Ready", "False"))))


def test_a_change_that_is_not_applied_yet_is_a_rollout_already():
    settled = engines(pod(condition("Ready")))

    assert not replicas_of(served(caching={"mode": "Never"}), settled, "token", NOW).rolling
    assert replicas_of(served(image="vllm:next"), settled, "token", NOW).rolling


def test_a_missed_probe_does_not_price_a_restart_at_the_pods_whole_life():
    def start_seconds(ready_after):
        workload = engines(pod(condition("Ready", seconds=ready_after)))
        return replicas_of(served(), workload, "token", NOW).start_seconds

    assert (start_seconds(150), start_seconds(86_400)) == (150, None)


def test_a_typo_in_the_arguments_freezes_a_toggle_and_does_not_forget_it():
    spec = {"model": "a/b", "runtime": "VLLM", "vllm": {"args": ["--max-model-len 4096"]}}

    model, problem = _parse(SERVED_MODEL.new({"name": "m"}, spec=spec))

    assert (model.spec.runtime, model.spec.paused, problem.reason) == ("VLLM", True, "InvalidSpec")
