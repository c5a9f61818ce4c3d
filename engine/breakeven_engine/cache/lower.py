"""What the device's cache asks of the tiers below it. On its own, this class is no tier at all."""

from breakeven_core.protocol import TierChange, TierName, TierState
from breakeven_engine.sequence import Sequence


class Lower:
    @property
    def busy(self) -> bool:
        return False

    def poll(self) -> None:
        """Between steps, when every published page has been launched."""

    def delays(
        self, sequence: Sequence, usable: int, matched: list[int], resumed: int, room: int | None
    ) -> bool:
        """Whether it is to wait for more of its first `usable` blocks to be restored.

        `room` is the pages that it still needs, or None if there are not that many.
        """
        return False

    def evicting_blocks(self, digests: list[bytes], pages: list[int]) -> None: ...

    def evicting_state(self, digest: bytes, pages: list[int]) -> None: ...

    def finished(self, sequence: Sequence) -> None:
        """Its path is cached, and it still holds the pages."""

    def suspend(self) -> None:
        """Caching was turned off."""

    def worked(self, engine_seconds: float) -> float:
        """Returns the engine seconds that other threads have taken since the last call."""
        return 0

    def states(self) -> list[TierState]:
        return []

    def take_changes(self) -> dict[TierName, TierChange]:
        return {}

    def snapshot(self) -> dict[TierName, TierChange]:
        return {}
