"""Nemotron-H, Nemotron-Nano and Nemotron-3-Nano. Each layer is one mixer or one feed-forward."""

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from breakeven_core.errors import ModelError
from breakeven_engine.models.attention import Attention
from breakeven_engine.models.decoder import Decoder, Layer
from breakeven_engine.models.feed_forward import (
    MLP,
    PLAIN,
    Experts,
    Router,
    expert_weights,
    require_activation,
)
from breakeven_engine.models.recurrent import Mamba2, RecurrentShape
from breakeven_engine.models.weights import Weights


def build(config: PreTrainedConfig, weights: Weights) -> Decoder:
    require_activation(config.mlp_hidden_act, "relu2")
    require_activation(config.mamba_hidden_act, "silu")
    model = Decoder(config, weights, config.layer_norm_epsilon, rotary=None)
    for index, kind in enumerate(config.hybrid_override_pattern):
        model.add(f"layers.{index}.norm", _layer(model, f"layers.{index}.mixer", kind))
    return model.finish("embeddings" if "embeddings.weight" in weights else "embedding", "norm_f")


def _layer(model: Decoder, name: str, kind: str) -> Layer:
    config = model.config
    if kind == "M":
        shape = RecurrentShape(
            heads=config.mamba_num_heads,
            value_dim=config.mamba_head_dim,
            groups=config.n_groups,
            key_dim=config.ssm_state_size,
            conv_width=config.conv_kernel,
        )
        return Mamba2(model, name, shape, bias=config.use_bias, conv_bias=config.use_conv_bias)
    if kind == "*":
        return Attention(model, name)
    if kind == "-":
        return _mlp(model, name, config.intermediate_size)
    if config.moe_latent_size:
        raise ModelError("experts in a latent space (moe_latent_size) are not supported")
    count, size, hidden = config.n_routed_experts, config.moe_intermediate_size, model.hidden_size
    up = expert_weights(model.weights, f"{name}.experts", PLAIN, count, size, hidden)
    down = expert_weights(model.weights, f"{name}.experts", ["down_proj"], count, hidden, size)
    shared = _mlp(model, f"{name}.shared_experts", config.moe_shared_expert_intermediate_size)
    return Experts(model, _sigmoid_router(model, f"{name}.gate"), up, down, shared)


def _mlp(model: Decoder, name: str, size: int) -> MLP:
    return MLP(model, name, size, up=PLAIN, gated=False, bias=model.config.mlp_bias)


def _sigmoid_router(model: Decoder, name: str) -> Router:
    """The bias and the groups steer which experts are chosen, but not their shares."""
    config, experts = model.config, model.config.n_routed_experts
    gate = model.weights.floats(f"{name}.weight", experts, model.hidden_size)
    bias = model.weights.floats(f"{name}.e_score_correction_bias", experts)

    def route(x: Tensor) -> tuple[Tensor, Tensor]:
        scores = (x.float() @ gate.T).sigmoid()
        merit = scores + bias
        if config.topk_group < config.n_group:
            groups = merit.unflatten(1, (config.n_group, -1))
            strength = groups.topk(2).values.sum(-1)
            weakest = strength.topk(config.n_group - config.topk_group, largest=False).indices
            groups.scatter_(1, weakest[..., None].expand(-1, -1, groups.shape[2]), -torch.inf)
        chosen = merit.topk(config.num_experts_per_tok).indices
        shares = scores.gather(1, chosen)
        if config.norm_topk_prob:
            shares = shares / (shares.sum(-1, keepdim=True) + 1e-20)
        return chosen, shares * config.routed_scaling_factor

    return route
