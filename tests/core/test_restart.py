from datetime import UTC, datetime, timedelta

from hypothesis import given, settings
from hypothesis import strategies as st

from breakeven_core.resources import CachingStatus
from breakeven_core.restart import RETRY_AFTER, Replica, Replicas, steer

OLD, NEW, LOADING = Replica(True, True), Replica(False, True), Replica(False, False)
CRASHED = Replica(False, False, "out of memory")


class Toggler:
    """Keeps nothing between steps but the status as JSON, as if each were a new process."""

    def __init__(self):
        self.now = datetime(2027, 1, 1, tzinfo=UTC)
        self.status = CachingStatus(
            enabled=True, recommended=True, reason="", message="", last_transition_time=self.now
        )

    def step(self, *replicas, wanted=False, after=1, rolling=False, **options):
        self.now += timedelta(seconds=after)
        course = steer(self.status, wanted, Replicas(replicas, 100, rolling), self.now, **options)
        status = self.status.model_copy(update={"enabled": course[0], "restart": course.restart})
        self.status = CachingStatus.model_validate_json(status.model_dump_json(exclude_none=True))
        return course.enabled, course.hindrance and course.hindrance[0]


def test_a_toggle_waits_for_another_rollout_and_is_not_reversed_halfway():
    toggler = Toggler()
    assert toggler.step(OLD, rolling=True) == (True, "RolloutInProgress")
    assert toggler.step(OLD) == (False, None)
    assert toggler.step(OLD, NEW, wanted=True) == (False, "Restarting")
    assert toggler.step(NEW) == (False, None)
    assert toggler.status.restart is None


def test_each_engine_that_gets_ready_renews_the_patience():
    toggler = Toggler()
    toggler.step(OLD, OLD)
    assert toggler.step(OLD, NEW, LOADING, after=500) == (False, None)
    assert toggler.step(OLD, NEW, LOADING, after=100) == (False, None)
    assert toggler.step(OLD, NEW, LOADING) == (True, "RolledBack")


def test_a_pause_uses_up_no_patience():
    toggler = Toggler()
    toggler.step(OLD)
    toggler.step(OLD, LOADING, paused=True)
    assert toggler.step(OLD, LOADING, after=9000) == (False, None)


def test_a_toggle_that_was_rolled_back_is_tried_again_only_much_later():
    toggler = Toggler()
    toggler.step(OLD)
    assert toggler.step(OLD, CRASHED) == (True, "RolledBack")
    toggler.step(OLD, wanted=True)
    assert toggler.step(OLD, after=RETRY_AFTER.total_seconds() - 5) == (True, "RolledBack")
    assert toggler.step(OLD, after=5) == (False, None)


def test_fixing_the_mode_as_it_is_forgets_a_rollback():
    toggler = Toggler()
    toggler.step(OLD, fixed=True)
    toggler.step(OLD, CRASHED, fixed=True)
    assert toggler.step(OLD, fixed=True) == (True, "RolledBack")
    toggler.step(OLD, wanted=True, fixed=True)
    assert toggler.step(OLD, fixed=True) == (False, None)


def test_engines_that_never_got_ready_may_take_the_other_mode_at_once():
    assert (
        Toggler().step(Replica(True, False, "no caching for this model"), rolling=True)[0] is False
    )


replicas = st.lists(st.builds(Replica, st.booleans(), st.booleans(), st.sampled_from(["", "x"])))


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.tuples(replicas, st.booleans(), st.booleans(), st.integers(0, 30_000))))
def test_while_anything_serves_the_mode_moves_only_from_rest_or_by_a_rollback(steps):
    toggler = Toggler()
    for each, wanted, rolling, after in steps:
        before = toggler.status
        enabled, _ = toggler.step(*each, wanted=wanted, rolling=rolling, after=after)
        if enabled == before.enabled or not any(replica.ready for replica in each):
            continue
        if toggler.status.restart.phase == "RolledBack":
            assert before.restart.phase == "Rolling"
        else:
            assert (enabled, rolling) == (wanted, False)
            assert {replica.caching for replica in each} == {before.enabled}
