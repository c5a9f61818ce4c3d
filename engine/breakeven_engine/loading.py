"""From a model's name to an engine that is warm and ready."""

from contextlib import closing
from pathlib import Path

import torch
from transformers import GenerationConfig, PreTrainedConfig

from breakeven_core.errors import ConfigError, ModelError
from breakeven_core.hub import model_folder
from breakeven_core.protocol import CacheLayout
from breakeven_core.settings import EngineSettings
from breakeven_engine import pins
from breakeven_engine.cache import PrefixCache
from breakeven_engine.engine import Engine
from breakeven_engine.kernels import Kernels
from breakeven_engine.messages import Launch, Ready
from breakeven_engine.models import build_model, read_config
from breakeven_engine.models.decoder import Decoder
from breakeven_engine.models.weights import RandomWeights, SavedWeights
from breakeven_engine.runner import hardware
from breakeven_engine.runner.mover import PageMover
from breakeven_engine.runner.runner import Runner
from breakeven_engine.scheduler import Scheduler
from breakeven_engine.tiers import opening
from breakeven_engine.tiers.store import fingerprint

# Reading this many keys takes about as long as the extra launch that reading them once needs.
_LEAST_SHARED_SAVING = {"cuda": 4096, "cpu": 512}


def load_engine(launch: Launch, kernels: Kernels | None = None) -> tuple[Engine, Ready]:
    settings = launch.engine_settings
    folder = model_folder(launch.model, launch.revision)
    config = read_config(folder, launch.model)
    stores = opening.open_stores(settings)
    pinned = []
    if launch.pinned_prefixes:
        pinned = pins.pinned_tokens(Path(launch.pinned_prefixes), folder, settings.block_size)
    device = hardware.claim_device(launch.threads)
    dtype = hardware.choose_dtype(settings.dtype, device)
    kernels = kernels or hardware.kernels_for(device)

    shapes = RandomWeights(torch.device("meta"), dtype, Kernels())
    max_model_len = _length_limit(build_model(config, shapes), settings.max_model_len)
    hardware.require_memory(device, shapes.bytes_read, settings.gpu_memory_utilization)
    hardware.require_host_cache(opening.host_bytes(settings))
    sources = [folder / "config.json"]
    if settings.load_format == "dummy":
        model = build_model(config, RandomWeights(device, dtype, kernels))
    else:
        folder = model_folder(launch.model, launch.revision, weights=True)
        with closing(SavedWeights(folder, device, dtype, kernels)) as weights:
            model = build_model(config, weights)
        sources += weights.files

    on_gpu = device.type == "cuda"
    token_budget = settings.max_num_batched_tokens or (8192 if on_gpu else 1024)
    kv_dtype = hardware.choose_kv_dtype(settings.kv_cache_dtype, dtype, device)
    geometry = model.needs.geometry(settings.block_size, kv_dtype)
    runner = Runner(model, geometry, settings.max_num_seqs, token_budget)
    seed = f"{launch.model}@{folder.name} {dtype} {kv_dtype} {settings.load_format}"
    paths = pins.pinned_paths(pinned, seed, settings.block_size)
    pages = _pool_pages(runner, settings)
    layout = CacheLayout(
        seed, settings.block_size, pages, geometry.state_pages, geometry.page_bytes
    )
    cache = PrefixCache(pins.with_pins(layout, paths), launch.caching)
    max_model_len = _longest_request(layout, cache.pool.pin(paths), settings, max_model_len)
    runner.allocate(pages, max_model_len)
    least_saving = None if model.needs.windowed else _LEAST_SHARED_SAVING[device.type]
    scheduler = Scheduler(cache, settings.max_num_seqs, token_budget, least_saving)
    engine = Engine(scheduler, runner, max_model_len)
    engine.calibrate(longest_prompt=16384 if on_gpu else 512)
    if stores or opening.host_bytes(settings):
        # The names of blocks cover the seed and the block size already.
        identity = f"{fingerprint(sources)} {device.type}" if stores else ""
        runner.mover = PageMover(runner.memory)
        opening.add_tiers(engine, runner.mover, settings, stores, identity)
    if launch.caching:
        engine.precompute(pinned)
    return engine, Ready(model.vocab_size, _stop_tokens(folder, config), token_budget)


def _length_limit(model: Decoder, asked: int | None) -> int:
    if asked and asked > model.max_positions and model.rotary:
        raise ConfigError(
            f"--max-model-len {asked} is beyond the model's {model.max_positions} positions"
        )
    return asked or model.max_positions


def _pool_pages(runner: Runner, settings: EngineSettings) -> int:
    geometry = runner.geometry
    room = hardware.room_for_pool(
        runner, settings.gpu_memory_utilization, opening.host_bytes(settings)
    )
    room //= geometry.page_bytes
    if not settings.kv_cache_tokens:
        pages = hardware.default_pool_pages(runner, room, settings.max_model_len or 0)
        if pages <= geometry.state_pages:
            raise ConfigError("the model leaves no memory for its cache: give the engine more")
        return pages
    pages = -(-settings.kv_cache_tokens // geometry.block_size) + geometry.state_pages
    if pages > room:
        fits = max(room - geometry.state_pages, 0) * geometry.block_size
        raise ConfigError(
            f"--kv-cache-tokens {settings.kv_cache_tokens} does not fit: "
            f"there is memory for {fits} tokens"
        )
    return pages


def _longest_request(
    layout: CacheLayout, pinned_pages: int, settings: EngineSettings, model_limit: int
) -> int:
    """It must fit when it runs alone."""
    pages = layout.capacity_blocks - layout.checkpoint_blocks
    if 2 * pinned_pages > pages:
        raise ConfigError(
            f"the pinned prefixes take the room of {pinned_pages * layout.block_size} tokens, over "
            f"half of a cache of {pages * layout.block_size}: pin fewer, or give it more memory"
        )
    fits = (pages - pinned_pages) * layout.block_size
    if settings.max_model_len and settings.max_model_len > fits:
        raise ConfigError(
            f"--max-model-len {settings.max_model_len} does not fit a cache of {fits} tokens: "
            "lower it, or give the cache more memory"
        )
    return min(model_limit, fits)


def _stop_tokens(folder: Path, config: PreTrainedConfig) -> frozenset[int]:
    ids = getattr(config, "eos_token_id", None)
    if (folder / "generation_config.json").is_file():
        try:
            ids = GenerationConfig.from_pretrained(folder).eos_token_id or ids
        except (OSError, ValueError) as error:
            raise ModelError(f"generation_config.json in {folder} is not valid: {error}") from error
    return frozenset([ids] if isinstance(ids, int) else ids or ())
