"""The edges of reading a pod's state. tests/e2e/cluster meets the real causes."""

from datetime import UTC, datetime, timedelta

import pytest

from breakeven_operator.problems import eviction_problem, pod_problem

NOW = datetime(2027, 1, 1, tzinfo=UTC)


def problem_after(ended, *, ready=False, minutes_ago=0):
    ended = {"finishedAt": (NOW - timedelta(minutes=minutes_ago)).isoformat(), **ended}
    container = {"ready": ready, "state": {"running": {}}, "lastState": {"terminated": ended}}
    return pod_problem(
        {"metadata": {"name": "p"}, "status": {"containerStatuses": [container]}}, NOW
    )


def test_of_a_log_only_the_last_error_line_reaches_the_status():
    log = "private\nerror: first\nerror: model 'x' is gated\nprivate"

    assert (
        problem_after({"exitCode": 1, "message": log}).message
        == "pod p stopped: model 'x' is gated"
    )
    assert "private" not in problem_after({"exitCode": 1, "message": "private"}).message


@pytest.mark.parametrize(("minutes_ago", "shown"), [(9, True), (11, False)])
def test_an_out_of_memory_kill_shows_for_a_while_after_the_pod_is_back(minutes_ago, shown):
    ended = {"exitCode": 137, "reason": "OOMKilled"}

    assert bool(problem_after(ended, ready=True, minutes_ago=minutes_ago)) == shown


def test_a_crash_is_forgotten_once_the_pod_is_ready():
    assert problem_after({"exitCode": 139}).reason == "Crashed"
    assert problem_after({"exitCode": 139}, ready=True) is None


def pod_since(minutes_ago, **status):
    since = (NOW - timedelta(minutes=minutes_ago)).isoformat()
    scheduled = {"type": "PodScheduled", "status": "True", "lastTransitionTime": since}
    return {"metadata": {"name": "p"}, "status": {"conditions": [scheduled], **status}}


@pytest.mark.parametrize(
    ("minutes_ago", "state", "shown"),
    [(9, "waiting", False), (11, "waiting", True), (11, "running", False)],
)
def test_a_pod_is_stuck_only_if_nothing_in_it_has_run_for_long(minutes_ago, state, shown):
    download = {"ready": False, "state": {state: {}}}
    pod = pod_since(minutes_ago, phase="Pending", initContainerStatuses=[download])

    assert bool(pod_problem(pod, NOW)) == shown


@pytest.mark.parametrize(("minutes_ago", "shown"), [(9, True), (11, False)])
def test_an_evicted_pod_that_lingers_is_forgotten_after_a_while(minutes_ago, shown):
    pod = pod_since(minutes_ago, phase="Failed", reason="Evicted")

    assert bool(eviction_problem(pod, NOW)) == shown
