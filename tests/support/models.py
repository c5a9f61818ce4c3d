"""Tiny random models of each family, saved by transformers, with a byte-level tokenizer."""

import torch
import transformers

from tests.support.tokenizer import byte_tokenizer

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

_COMMON = {
    "vocab_size": 272,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": 257,
}
_LAYERS = {"num_hidden_layers": 2}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 10000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 10000.0,
    "factor": 4.0,
    "original_max_position_embeddings": 2048,
}
_NEMOTRON = {
    "head_dim": 16,
    "mamba_num_heads": 6,
    "mamba_head_dim": 16,
    "n_groups": 2,
    "ssm_state_size": 32,
    "chunk_size": 32,
}
_GRANITE = {
    "num_hidden_layers": 3,
    "layer_types": ["mamba", "attention", "mamba"],
    "mamba_n_heads": 8,
    "mamba_d_head": 16,
    "mamba_d_state": 16,
    "mamba_chunk_size": 32,
    "shared_intermediate_size": 80,
    "embedding_multiplier": 2,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.7,
    "logits_scaling": 2,
}
_QWEN3_5 = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}

DENSE = {
    "llama": ("llama", {**_LAYERS, "rope_parameters": _LLAMA3_ROPE}),
    "qwen2": ("qwen2", {**_LAYERS, "rope_parameters": _YARN}),
    "qwen3": ("qwen3", {**_LAYERS, "head_dim": 32}),
    "mistral": ("mistral", {**_LAYERS, "sliding_window": 40}),
    "qwen3_moe": ("qwen3_moe", {**_LAYERS, **_EXPERTS}),
}
HYBRID = {
    "nemotron_h": ("nemotron_h", {**_NEMOTRON, "hybrid_override_pattern": "M-*M-"}),
    "nemotron_h_moe": (
        "nemotron_h",
        {
            **_NEMOTRON,
            "hybrid_override_pattern": "ME*ME",
            "n_routed_experts": 8,
            "n_group": 2,
            "moe_intermediate_size": 48,
            "moe_shared_expert_intermediate_size": 80,
            "routed_scaling_factor": 2.5,
        },
    ),
    "granite": ("granitemoehybrid", {**_GRANITE, "num_local_experts": 0}),
    "granite_moe": (
        "granitemoehybrid",
        {**_GRANITE, "num_local_experts": 4, "position_embedding_type": "rope"},
    ),
    "qwen3_5": ("qwen3_5_text", _QWEN3_5),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        {**_QWEN3_5, **_EXPERTS, "shared_expert_intermediate_size": 80},
    ),
}
FAMILIES = DENSE | HYBRID


def tiny_model(family, folder, **changes):
    model_type, settings = FAMILIES[family]
    config = transformers.AutoConfig.for_model(model_type, **{**_COMMON, **settings, **changes})
    model = transformers.AutoModelForCausalLM.from_config(config)
    randomize(model)
    byte_tokenizer(folder)
    model.save_pretrained(folder)
    return folder


@torch.no_grad()
def randomize(model):
    """The default initialisation forgets a state within a few tokens, which hides state faults."""
    seeded = {"generator": torch.Generator().manual_seed(0)}
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):
            tensor.uniform_(0.05, 1, **seeded).log_()
        elif name.endswith("dt_bias"):
            tensor.uniform_(-4, -2, **seeded)
        elif name.endswith(".D"):
            tensor.uniform_(0, 0.3, **seeded)
        elif name.endswith("conv1d.weight"):
            tensor.normal_(0, 0.5, **seeded)
        elif tensor.ndim == 1:
            tensor.add_(torch.empty_like(tensor).normal_(0, 0.1, **seeded))
        else:
            tensor.normal_(0, 1 if "embed" in name else tensor.shape[-1] ** -0.5, **seeded)
