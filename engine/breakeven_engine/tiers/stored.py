"""The tier over a `Store`. Threads do all that can block, and only the step loop touches pages."""

from breakeven_core.protocol import CacheLayout, TierName
from breakeven_engine.tiers.holdings import Holdings
from breakeven_engine.tiers.lookups import Lookups
from breakeven_engine.tiers.pieces import Pieces
from breakeven_engine.tiers.reader import Reader
from breakeven_engine.tiers.store import Addresses, Store
from breakeven_engine.tiers.tier import Mover, Reading, Tier
from breakeven_engine.tiers.writer import Writer


class StoredTier(Tier):
    def __init__(
        self, name: TierName, layout: CacheLayout, mover: Mover, store: Store, identity: str
    ) -> None:
        super().__init__(name, layout, mover, capacity=0)
        pieces = Pieces(layout, mover, Addresses(identity))
        self._holdings = Holdings(layout, self.state, self._changes)
        self._reader = Reader(store, pieces, mover, self.state, self.worth)
        self.lookups = Lookups(store, pieces.addresses, self.state, layout.checkpoint_blocks > 0)
        self.writer = Writer(store, pieces, mover, self.state, self.worth, self._holdings)

    @property
    def busy(self) -> bool:
        return self._reader.busy or self.writer.busy

    def keys(self) -> list[int]:
        return self._holdings.keys()

    def lacks(self, digests: list[bytes]) -> None:
        self._holdings.forget(digests)

    def read(self, reading: Reading) -> None:
        self._reader.read(reading)

    def poll(self) -> None:
        for reading in self._reader.poll():
            self._holdings.forget(reading.names[reading.arrived :])

    def suspend(self) -> None:
        self._reader.stop_all()
        self.writer.drop_queue()
