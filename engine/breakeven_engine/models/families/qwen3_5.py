"""Qwen3.5's text model, dense or MoE: gated delta net layers with gated attention between."""

from transformers import PreTrainedConfig

from breakeven_engine.models.attention import Attention, head_dim_of
from breakeven_engine.models.decoder import Decoder, Layer, Rotary
from breakeven_engine.models.families.llama import qwen_experts
from breakeven_engine.models.feed_forward import MLP, require_activation
from breakeven_engine.models.recurrent import GatedDeltaNet, RecurrentShape
from breakeven_engine.models.weights import Weights


def build(config: PreTrainedConfig, weights: Weights) -> Decoder:
    require_activation(config.hidden_act, "silu")
    # For text, the three axes of its multimodal rotary embedding are equal: the plain one.
    rotary = Rotary(config, head_dim_of(config), weights.device)
    model = Decoder(config, weights, config.rms_norm_eps, rotary, norm_offset=1)
    shape = RecurrentShape(
        heads=config.linear_num_value_heads,
        value_dim=config.linear_value_head_dim,
        groups=config.linear_num_key_heads,
        key_dim=config.linear_key_head_dim,
        conv_width=config.linear_conv_kernel_dim,
    )
    for index, kind in enumerate(config.layer_types):
        name = f"layers.{index}"
        mixer: Layer
        if kind == "linear_attention":
            mixer = GatedDeltaNet(model, f"{name}.linear_attn", shape)
        else:
            mixer = Attention(model, f"{name}.self_attn", head_norms=True, output_gate=True)
        model.add(f"{name}.input_layernorm", mixer)
        model.add(f"{name}.post_attention_layernorm", _feed_forward(model, f"{name}.mlp"))
    return model.finish()


def _feed_forward(model: Decoder, name: str) -> Layer:
    config = model.config
    if "moe" not in config.model_type:
        return MLP(model, name, config.intermediate_size)
    shared = MLP(model, f"{name}.shared_expert", config.shared_expert_intermediate_size)
    gate = model.weights.linear(model.hidden_size, {f"{name}.shared_expert_gate": 1})
    return qwen_experts(model, name, True, lambda x, batch: shared(x, batch) * gate(x).sigmoid())
