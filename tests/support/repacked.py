"""Checkpoints that are repacked as they load, and float64 models that compute what they hold."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from support.digests import digest
from vllm_backend_ops.formats.grouped_rows import Layout, decode
from vllm_backend_plugin.weights.schemes.detection import read_settings

FIXTURES = Path(__file__).parents[1] / "fixtures/repacked"
NVFP4_FORMAT = "nvfp4-pack-quantized"


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def rounded(x, ranks=1):
    """Rounds each 32 inputs to int8. Ranks that share such a group round their parts apart."""
    inputs = x.shape[-1]
    edges = sorted({*range(0, inputs, 32), *range(0, inputs, inputs // ranks)})[1:]
    groups = x.tensor_split(edges, dim=-1)
    steps = [group.abs().amax(dim=-1, keepdim=True) / 127 for group in groups]
    return torch.cat([(g / step).round() * step for g, step in zip(groups, steps, strict=True)], -1)


def plain_linear(weight, bias=None):
    linear = nn.Linear(*weight.T.shape, bias=False)
    linear.weight = nn.Parameter(weight.double())
    linear.bias = bias if bias is None else nn.Parameter(bias.double())
    return linear


def rounding_linear(weight, bias=None, order=None, smooth=1, ranks=1):
    """It rounds its inputs in the groups that they form in this `order`."""
    order = torch.arange(weight.shape[1]) if order is None else order
    linear = plain_linear(weight[:, order], bias)
    linear.register_forward_pre_hook(lambda _, x: rounded((x[0] * smooth)[..., order], ranks))
    return linear


class ExpertsApart(nn.ModuleList):
    """Stands in for transformers' stacked experts, so that each has linears of its own."""

    def forward(self, x, chosen, weights):
        y = torch.zeros_like(x)
        for index, expert in enumerate(self):
            inner = nn.functional.silu(expert["gate_proj"](x)) * expert["up_proj"](x)
            y += expert["down_proj"](inner) * (weights * (chosen == index)).sum(-1, keepdim=True)
        return y


def repacked_weights(folder):
    """Returns the float32 weight that the plugin makes of each quantized linear."""
    stored = load_file(folder / "model.safetensors")
    tensors = dict(read_settings(settings_of(folder), "").translate(stored.items()))
    weights = {}
    for module in [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]:
        rows = tensors[f"{module}.qweight"]
        if (scales := tensors.get(f"{module}.per_channel_scale")) is None:
            layout = Layout.of(rows[0])
            weight = decode(layout, layout.body(rows))[:, : layout.inputs]
            order = tensors.get(f"{module}.input_order", torch.arange(layout.inputs))
            weights[module] = weight[:, order.argsort()]
        else:
            size = int(tensors.get(f"{module}.group_size", rows.shape[1]))
            scales = torch.atleast_2d(scales)[: len(rows), torch.arange(rows.shape[1]) // size]
            weights[module] = rows.view(torch.float8_e4m3fn).float() * scales.float()
    return weights


def digests_of(folder, weights):
    """compressed-tensors dequantizes NVFP4 to bfloat16. Another test has it do so in float32."""
    dtype = torch.bfloat16 if settings_of(folder).get("format") == NVFP4_FORMAT else torch.float32
    return {module: digest(weight.to(dtype).float()) for module, weight in weights.items()}


def library_weights(folder):
    """Returns the weights of the format's own library. Only their digests are kept."""
    weights = repacked_weights(folder)
    digests = json.loads((folder / "digests.json").read_text())
    assert digests_of(folder, weights) == digests
    return weights


def oracle_of(folder, ranks=1):
    config, stored = AutoConfig.from_pretrained(folder), load_file(folder / "model.safetensors")
    del config.quantization_config
    model = AutoModelForCausalLM.from_config(config).double().eval()
    for layer in model.model.layers if config.model_type == "qwen3_moe" else ():
        layer.mlp.experts = ExpertsApart(nn.ModuleDict() for _ in range(config.num_experts))
    weights = library_weights(folder)
    floats = {name: each for name, each in stored.items() if name.rpartition(".")[0] not in weights}
    model.load_state_dict(floats, strict=False)
    for module, weight in weights.items():
        groups = stored.get(f"{module}.g_idx", stored.get(f"{module}.weight_g_idx"))
        order = None if groups is None else groups.argsort(stable=True)
        shares = ranks if module.endswith(("o_proj", "down_proj")) else 1
        own = weight, stored.get(f"{module}.bias")
        in_fp8 = getattr(stored.get(f"{module}.weight"), "dtype", None) == torch.float8_e4m3fn
        model.set_submodule(
            module, plain_linear(*own) if in_fp8 else rounding_linear(*own, order, ranks=shares)
        )
    return model
