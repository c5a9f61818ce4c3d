"""From an engine's settings to its tiers."""

import os
from pathlib import Path

from breakeven_core.errors import ConfigError
from breakeven_core.protocol import CacheLayout, TierName
from breakeven_core.settings import SHARED_CACHE_PASSWORD_VARIABLE, EngineSettings, size_bytes
from breakeven_engine.engine import Engine
from breakeven_engine.tiers.disk import DiskStore
from breakeven_engine.tiers.host import HostTier
from breakeven_engine.tiers.shared import SharedStore
from breakeven_engine.tiers.stack import TierStack
from breakeven_engine.tiers.store import Store
from breakeven_engine.tiers.stored import StoredTier
from breakeven_engine.tiers.tier import Mover


def open_stores(settings: EngineSettings) -> dict[TierName, Store]:
    stores: dict[TierName, Store] = {}
    if settings.disk_cache_path:
        try:
            path = Path(settings.disk_cache_path).expanduser()
        except RuntimeError:
            raise ConfigError(
                f"--disk-cache-path {settings.disk_cache_path}: there is no such home folder"
            ) from None
        stores["disk"] = DiskStore(path, size_bytes(settings.disk_cache_size))
    elif settings.disk_cache_size != EngineSettings().disk_cache_size:
        raise ConfigError("--disk-cache-size needs --disk-cache-path")
    if settings.shared_cache_url:
        password = os.environ.get(SHARED_CACHE_PASSWORD_VARIABLE, "").strip() or None
        stores["shared"] = SharedStore(settings.shared_cache_url, password)
    return stores


def host_bytes(settings: EngineSettings) -> int:
    return size_bytes(settings.host_cache_size or "0")


def add_tiers(
    engine: Engine,
    mover: Mover,
    settings: EngineSettings,
    stores: dict[TierName, Store],
    identity: str,
) -> None:
    """`identity` covers all that decides a page's bytes, beyond what the layout's seed does."""
    cache, layout, host = engine.cache, engine.cache.layout, None
    if size := host_bytes(settings):
        _require_one_entry("host", str(settings.host_cache_size), layout)
        host = HostTier(layout, mover, size // layout.block_bytes)
        cache.evict_earlier(engine.scheduler.token_budget)
    if "disk" in stores:
        _require_one_entry("disk", settings.disk_cache_size, layout)
    stored = [StoredTier(name, layout, mover, store, identity) for name, store in stores.items()]
    threads_compete = not engine.runner.overlaps
    cache.pool.lower = TierStack(cache, host, stored, lambda: engine.costs.model, threads_compete)


def _require_one_entry(tier: TierName, size: str, layout: CacheLayout) -> None:
    least = (1 + layout.checkpoint_blocks) * layout.block_bytes
    if size_bytes(size) < least:
        raise ConfigError(
            f"--{tier}-cache-size {size} is {size_bytes(size):,} bytes, but this model's smallest "
            f"prefix takes {least:,}: give a size with a unit, such as 8Gi"
        )
