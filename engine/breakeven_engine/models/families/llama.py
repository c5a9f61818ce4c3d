"""Llama, and those that differ from it in a detail: Mistral, Qwen2, Qwen3 and Qwen3-MoE."""

from transformers import PreTrainedConfig

from breakeven_engine.models.attention import Attention, head_dim_of
from breakeven_engine.models.decoder import Decoder, Layer, Rotary
from breakeven_engine.models.feed_forward import (
    GATED,
    MLP,
    Experts,
    expert_weights,
    require_activation,
    softmax_router,
)
from breakeven_engine.models.weights import Weights


def build(config: PreTrainedConfig, weights: Weights) -> Decoder:
    require_activation(config.hidden_act, "silu")
    rotary = Rotary(config, head_dim_of(config), weights.device)
    model = Decoder(config, weights, config.rms_norm_eps, rotary)
    for index in range(config.num_hidden_layers):
        name = f"layers.{index}"
        attention = Attention(
            model,
            f"{name}.self_attn",
            qkv_bias=config.model_type == "qwen2",
            head_norms=config.model_type.startswith("qwen3"),
            window=_window(config, index),
        )
        model.add(f"{name}.input_layernorm", attention)
        model.add(f"{name}.post_attention_layernorm", _feed_forward(model, f"{name}.mlp", index))
    return model.finish()


def qwen_experts(model: Decoder, name: str, renormalize: bool, shared: Layer | None) -> Experts:
    count, size, hidden = (
        model.config.num_experts,
        model.config.moe_intermediate_size,
        model.hidden_size,
    )
    up = expert_weights(model.weights, f"{name}.experts", GATED, count, size, hidden)
    down = expert_weights(model.weights, f"{name}.experts", ["down_proj"], count, hidden, size)
    return Experts(
        model, softmax_router(model, f"{name}.gate", count, renormalize), up, down, shared
    )


def _window(config: PreTrainedConfig, index: int) -> int | None:
    by_layer = config.model_type in ("qwen2", "qwen3")
    if config.model_type == "llama" or (by_layer and config.layer_types[index] == "full_attention"):
        return None
    window: int | None = config.sliding_window
    return window


def _feed_forward(model: Decoder, name: str, index: int) -> Layer:
    config = model.config
    if (
        config.model_type == "qwen3_moe"
        and index not in config.mlp_only_layers
        and (index + 1) % config.decoder_sparse_step == 0
    ):
        return qwen_experts(model, name, config.norm_topk_prob, shared=None)
    return MLP(model, name, config.intermediate_size, bias=getattr(config, "mlp_bias", False))
