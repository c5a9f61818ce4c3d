"""Granite 4 hybrid: Mamba-2 or attention, then an MLP with or without experts beside it."""

from transformers import PreTrainedConfig

from breakeven_engine.models.attention import Attention, head_dim_of
from breakeven_engine.models.decoder import Decoder, Layer, Rotary
from breakeven_engine.models.feed_forward import MLP, Experts, require_activation, softmax_router
from breakeven_engine.models.recurrent import Mamba2, RecurrentShape
from breakeven_engine.models.weights import Weights


def build(config: PreTrainedConfig, weights: Weights) -> Decoder:
    require_activation(config.hidden_act, "silu")
    rotates = config.position_embedding_type == "rope"
    model = Decoder(
        config,
        weights,
        config.rms_norm_eps,
        Rotary(config, head_dim_of(config), weights.device) if rotates else None,
        embedding_scale=config.embedding_multiplier,
        residual_scale=float(config.residual_multiplier),
        logit_scale=1 / config.logits_scaling,
    )
    shape = RecurrentShape(
        heads=config.mamba_n_heads,
        value_dim=config.mamba_d_head,
        groups=config.mamba_n_groups,
        key_dim=config.mamba_d_state,
        conv_width=config.mamba_d_conv,
    )
    biases = {"bias": config.mamba_proj_bias, "conv_bias": config.mamba_conv_bias}
    for index, kind in enumerate(config.layer_types):
        name = f"layers.{index}"
        mixer: Layer
        if kind in ("attention", "full_attention"):
            mixer = Attention(model, f"{name}.self_attn", scale=config.attention_multiplier)
        else:
            mixer = Mamba2(model, f"{name}.mamba", shape, **biases)
        model.add(f"{name}.input_layernorm", mixer)
        model.add(f"{name}.post_attention_layernorm", _feed_forward(model, name))
    return model.finish()


def _feed_forward(model: Decoder, layer: str) -> Layer:
    config, weights, hidden = model.config, model.weights, model.hidden_size
    size = config.shared_intermediate_size
    shared = MLP(model, f"{layer}.shared_mlp", size, up=["input_linear"], down="output_linear")
    if not (count := config.num_local_experts):
        return shared
    name, size = f"{layer}.block_sparse_moe", config.intermediate_size
    up = weights.tensor(f"{name}.input_linear.weight", count, 2 * size, hidden)
    down = weights.tensor(f"{name}.output_linear.weight", count, hidden, size)
    return Experts(model, softmax_router(model, f"{name}.router.layer", count), up, down, shared)
