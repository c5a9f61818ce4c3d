"""The next step towards having all of a model's engines in one mode. Pure.

Whether to toggle, wait or roll back is for the control loop and `breakeven_core.restart`.
"""

from collections.abc import Sequence
from typing import Literal

from breakeven_core.restart import Replica, may_stop_first


def next_step(
    replicas: Sequence[Replica], caching: bool, count: int, *, room: bool
) -> int | Literal["Start", "Wait", "NoRoom"]:
    """A number is the engine to stop. `room`: one more can run beside these."""
    stale = [number for number, replica in enumerate(replicas) if replica.caching != caching]
    for number in stale:
        if not replicas[number].ready:
            return number
    if len(replicas) < count:
        return "Start"
    if not stale or not all(replica.ready for replica in replicas):
        return "Wait"
    if len(replicas) > count:
        return stale[0]
    if room:
        return "Start"
    return stale[0] if may_stop_first(len(replicas)) else "NoRoom"
