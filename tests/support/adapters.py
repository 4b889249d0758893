"""Random LoRA adapters."""

import copy
import json

import torch
from safetensors.torch import save_file
from torch import nn

from support.plain import Plain

RANK, ALPHA = 4, 8


def _random(_name, shape):
    return 0.07 * torch.randn(shape).bfloat16().float()


def save_adapter(folder, base, targets, draw=_random):
    """Returns the merged model."""
    merged, tensors = copy.deepcopy(base), {}
    plain = isinstance(merged, Plain)
    for name, module in (
        zip(merged.names, merged.parts, strict=True) if plain else merged.named_modules()
    ):
        if name.endswith(targets):
            a, b = (draw(name, each) for each in _shapes(module))
            update = b @ a * ALPHA / RANK
            embeds = isinstance(module, nn.Embedding)
            module.weight = nn.Parameter(module.weight + (update.T if embeds else update))
            key = f"base_model.model.{name}.lora_" + ("embedding_{}" if embeds else "{}.weight")
            tensors |= {key.format("A"): a, key.format("B"): b}
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return merged


def _shapes(module):
    outputs, inputs = module.weight.shape[:: -1 if isinstance(module, nn.Embedding) else 1]
    return (RANK, inputs), (outputs, RANK)
