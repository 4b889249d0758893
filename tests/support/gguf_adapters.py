"""The PEFT adapters that the files in fixtures/gguf-adapters were made from."""

import zlib

import numpy as np
import torch

from support.adapters import save_adapter
from support.gguf_models import FIXTURES, with_rounded_inputs

ADAPTER_FIXTURES = FIXTURES.with_name("gguf-adapters")
_ATTENTION = "q_proj", "k_proj", "v_proj", "o_proj"
_DELTA_NET = "in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"
_SHARED_MLP = "shared_mlp.input_linear", "shared_mlp.output_linear"
# For each base in `ORIGINALS`, and for SmolLM2, the file's type and the modules that it changes.
ADAPTERS = {
    "llama": ("f32", (*_ATTENTION, "gate_proj", "up_proj", "down_proj")),
    "qwen2": ("bf16", ("q_proj", "embed_tokens", "lm_head")),
    "phi3": ("q8_0", ("qkv_proj", "gate_up_proj")),
    "qwen3.5": ("f16", (*_DELTA_NET, "q_proj")),
    "qwen3.5-moe": ("f16", ("in_proj_z", "shared_expert.up_proj")),
    "granite4": ("f16", ("v_proj", "in_proj", *_SHARED_MLP)),
    **dict.fromkeys(
        ["mixtral", "smollm3", "granite", "granite-moe", "gemma3", "hunyuan"],
        ("f16", ("q_proj", "k_proj")),
    ),
    "smollm2": ("f16", tuple(f"layers.{x}.self_attn.{y}" for x in (0, 15) for y in _ATTENTION)),
}


def adapter_fixture(name):
    return ADAPTER_FIXTURES / f"{name}.gguf"


def save_original_adapter(folder, base, name):
    """Returns the merged model."""
    return save_adapter(folder, base, ADAPTERS[name][1], _exact_in_every_type)


def beside_rounded_inputs(base, merged):
    """Returns `base` with its inputs rounded, and the adapter's share added from the exact ones."""
    for name, layer in base.named_modules():
        if isinstance(layer, torch.nn.Linear):
            update, seen = merged.get_submodule(name).weight - layer.weight, []
            layer.register_forward_pre_hook(lambda _, x, seen=seen: seen.append(x[0]))
            layer.register_forward_hook(lambda *io, w=update, seen=seen: io[2] + seen.pop() @ w.T)
    return with_rounded_inputs(base)


def _exact_in_every_type(name, shape):
    random = np.random.RandomState(zlib.crc32(f"{name}{shape}".encode()))
    codes = random.randint(-127, 128, shape)
    codes[:, ::32] = 127  # It fixes the scale of a Q8_0 block.
    return torch.tensor(codes / 1024, dtype=torch.float32)
