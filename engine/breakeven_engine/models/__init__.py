"""Which models the engine runs."""

from collections.abc import Callable
from pathlib import Path

import msgspec
from transformers import AutoConfig, PreTrainedConfig

from breakeven_core.errors import ModelError
from breakeven_engine.models.decoder import Decoder
from breakeven_engine.models.families import granite, llama, nemotron_h, qwen3_5
from breakeven_engine.models.weights import Weights

FAMILIES: dict[str, Callable[[PreTrainedConfig, Weights], Decoder]] = {
    "llama": llama.build,
    "mistral": llama.build,
    "qwen2": llama.build,
    "qwen3": llama.build,
    "qwen3_moe": llama.build,
    "qwen3_5": qwen3_5.build,
    "qwen3_5_text": qwen3_5.build,
    "qwen3_5_moe": qwen3_5.build,
    "qwen3_5_moe_text": qwen3_5.build,
    "nemotron_h": nemotron_h.build,
    "granitemoehybrid": granite.build,
}


class _Summary(msgspec.Struct):
    model_type: str = ""
    architectures: list[str] | None = None
    quantization_config: object = None
    compression_config: object = None
    quantization: object = None
    text_config: "_Summary | None" = None

    @property
    def quantized(self) -> bool:
        marked = self.quantization_config or self.compression_config or self.quantization
        return bool(marked or (self.text_config and self.text_config.quantized))


def read_config(folder: Path, model: str) -> PreTrainedConfig:
    """The text model's config. What cannot run is refused here, before weights are fetched."""
    try:
        summary = msgspec.convert(PreTrainedConfig.get_config_dict(folder)[0], _Summary)
        _require_support(summary, folder, model)
        whole = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except ModelError:
        raise
    except Exception as error:  # config classes raise whatever their checks happen to
        cause = " ".join(str(error).split())
        raise ModelError(f"the config.json of model {model!r} is not valid: {cause}") from error
    config: PreTrainedConfig = whole.get_text_config()
    config.tie_word_embeddings = whole.tie_word_embeddings
    return config


def build_model(config: PreTrainedConfig, weights: Weights) -> Decoder:
    return FAMILIES[config.model_type](config, weights)


def _require_support(summary: _Summary, folder: Path, model: str) -> None:
    architecture = (summary.architectures or [summary.model_type])[0]
    other_head = architecture.endswith(("Classification", "QuestionAnswering", "RewardModel"))
    if summary.model_type not in FAMILIES or other_head:
        raise ModelError(
            f"model {model!r} has the unsupported architecture {architecture!r}; "
            f"the engine runs language models of these types: {', '.join(FAMILIES)}. "
            "For others, use `runtime: VLLM`"
        )
    if summary.quantized or (folder / "hf_quant_config.json").is_file():
        raise ModelError(
            f"model {model!r} is quantized, which the engine does not support: "
            "serve it with `runtime: VLLM`"
        )
