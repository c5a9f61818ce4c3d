import pytest

from breakeven_cli.local.rollout import next_step
from breakeven_core.restart import Replica


@pytest.mark.parametrize("spare", [0, 1])
@pytest.mark.parametrize("count", [2, 3])
def test_a_toggle_replaces_one_engine_at_a_time_and_always_leaves_one_ready(count, spare):
    replicas, starts = [Replica(True, True)] * count, 0
    while replicas != [Replica(False, True)] * count:
        step = next_step(replicas, False, count, room=len(replicas) < count + spare)
        if step == "Start":
            replicas, starts = [*replicas, Replica(False, False)], starts + 1
        elif step == "Wait":
            assert not replicas[-1].ready
            replicas[-1] = Replica(False, True)
        else:
            del replicas[step]
        assert count - 1 + spare <= sum(replica.ready for replica in replicas)
    assert starts == count


def test_the_only_engine_is_not_stopped_to_make_room():
    assert next_step([Replica(True, True)], False, 1, room=False) == "NoRoom"


def test_a_roll_back_stops_the_engine_that_failed_and_not_one_that_serves():
    assert next_step([Replica(True, True), Replica(False, False, "why")], True, 1, room=False) == 1
