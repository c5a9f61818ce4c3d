"""What vLLM's metrics say of its cache and its work. Pure."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

from breakeven_core.protocol import CacheLayout

_SETTINGS = "vllm:cache_config_info"
_FIGURES = {
    "vllm:num_requests_waiting": "waiting",
    "vllm:kv_cache_usage_perc": "usage",
    "vllm:prompt_tokens_total": "prompt_tokens",
    "vllm:prefix_cache_hits_total": "cached_tokens",
    "vllm:generation_tokens_total": "output_tokens",
    "vllm:num_preemptions_total": "preemptions",
    "vllm:iteration_tokens_total_count": "steps",
}
_WANTED = tuple(name + "{" for name in (_SETTINGS, *_FIGURES))
# vLLM pads the smaller kind of layer, and not the larger, if they are within this ratio.
_PADDING_RATIO = 1.5


@dataclass(frozen=True, slots=True)
class Figures:
    """Summed over the data-parallel ranks."""

    waiting: float = 0
    usage: float = 0
    """The share of a rank's blocks that running requests hold."""
    prompt_tokens: float = 0
    cached_tokens: float = 0
    output_tokens: float = 0
    preemptions: float = 0
    steps: float = 0


@dataclass(frozen=True, slots=True)
class Reading:
    figures: Figures
    settings: Mapping[str, str]
    """Of the cache. Those that are not set are left out."""
    ranks: int

    @property
    def caching(self) -> bool:
        return self.settings.get("enable_prefix_caching") == "True"

    @property
    def hybrid(self) -> bool:
        return "mamba_block_size" in self.settings

    def layout(self, seed: str, state_blocks: int) -> CacheLayout:
        """Of one rank. `state_blocks` is how many of vLLM's blocks a checkpoint takes."""
        settings = self.settings
        size = int(settings.get("effective_attention_block_size") or settings["block_size"])
        unit = int(settings.get("prefix_match_unit", size))
        blocks = int(settings["num_gpu_blocks"])
        if self.ranks > 1:  # the server adds up its ranks' blocks, and reports that for each
            blocks //= self.ranks
        tokens = (blocks - 1) * size  # one block is a placeholder
        if not self.hybrid:  # with several groups of layers, a token takes a block in each
            tokens = min(tokens, int(settings.get("kv_cache_size_tokens", tokens)))
        checkpoint = state_blocks * size // unit
        capacity = max(tokens // unit, 1)  # an encoder has no cache at all
        return CacheLayout(seed, unit, capacity, checkpoint, plain_lru=True)


def read_metrics(text: str) -> Reading | None:
    """None until vLLM has sized its cache. Most lines are histograms, and are not parsed."""
    wanted = "\n".join(line for line in text.splitlines() if line.startswith(_WANTED))
    sums: Counter[str] = Counter()
    ranks = []
    for family in text_string_to_metric_families(wanted):
        for sample in family.samples:
            if sample.name == _SETTINGS:
                ranks.append(
                    {key: value for key, value in sample.labels.items() if value != "None"}
                )
            else:
                sums.update({_FIGURES[sample.name]: sample.value})
    if not ranks or "num_gpu_blocks" not in ranks[0]:
        return None
    count = len({settings.get("engine") for settings in ranks})
    return Reading(Figures(**sums), ranks[0], count)


def state_blocks(layer_kinds: Sequence[str]) -> int:
    """vLLM deals layers into groups of one size, and each group of state layers takes a block."""
    state = sum(any(word in kind for word in ("mamba", "linear", "conv")) for kind in layer_kinds)
    attention = sum("attention" in kind and "linear" not in kind for kind in layer_kinds)
    fewer, more = sorted((state, attention))
    if more < _PADDING_RATIO * fewer or not fewer:
        return 1
    return math.ceil(state / fewer)
