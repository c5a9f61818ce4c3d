"""The models that the real vLLM is tested on, as specs. The CPU build must be able to run them."""

import json

import torch
import transformers
from safetensors.torch import save_file

from tests.support.models import SMOLLM, tiny_model
from tests.support.tokenizer import byte_tokenizer

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
CACHE_TOKENS = 4096
ENVIRONMENT = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
_TOOLS = ["--enable-auto-tool-choice", "--tool-call-parser=hermes"]


def smollm(_):
    return _spec(SMOLLM, 32)


def with_lora(folder):
    """It has a template that knows tools, and a LoRA named `sql`."""
    model, lora = tiny_model("llama", folder / "llama", hidden_size=128), folder / "lora"
    lora.mkdir()
    settings = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["o_proj"]}
    (lora / "adapter_config.json").write_text(json.dumps(settings))
    name = "base_model.model.model.layers.0.self_attn.o_proj.lora_{}.weight"
    weights = {name.format("A"): torch.ones(8, 128) / 99, name.format("B"): torch.ones(128, 8) / 99}
    save_file(weights, lora / "adapter_model.safetensors")
    return _spec(model, 32, "--enable-lora", "--lora-modules", f"sql={lora}")


def hybrid(folder):
    """Two state layers to one of attention. The CPU build fails to cache Mamba-2's states."""
    config = transformers.AutoConfig.for_model(
        "lfm2",
        layer_types=["conv", "full_attention", "conv"],
        vocab_size=272,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        eos_token_id=257,
        conv_dim=128,
        block_dim=128,
        block_ff_dim=256,
        block_auto_adjust_ff_dim=False,
    )
    model = byte_tokenizer(folder / "hybrid")
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(model)
    return _spec(model, 128)


def _spec(model, block_size, *args):
    blocks = f"--num-gpu-blocks-override={CACHE_TOKENS // block_size}"
    return {
        "model": str(model),
        "runtime": "VLLM",
        "gpus": 0,
        "engine": {"maxModelLen": 3072, "blockSize": block_size, "dtype": "bfloat16"},
        "vllm": {"args": ["--enforce-eager", blocks, *_TOOLS, *args]},
    }
