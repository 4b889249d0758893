"""The SmoothQuant and WeightOnly formats, written and computed plainly from their definitions."""

import json

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from support.checkpoints import update_config
from support.int4 import stored_levels
from support.numerics import hadamard


class StoredLinear(nn.Module):
    def __init__(self, tensors):
        super().__init__()
        self.tensors = {name: tensor.double() for name, tensor in tensors.items()}
        if "tables" in tensors:
            levels = stored_levels(tensors["qweight"], tensors["tables"])
            self.tensors["qweight"] = levels[:, : len(tensors["smooth"])]

    def forward(self, x):
        t = self.tensors
        if "scales" in t:
            return x @ t["qweight"].T * t["scales"] + t.get("bias", 0)
        block = int(t.get("rotation_block", 1))
        u = (x - t.get("mean_input", 0)) * t.get("smooth", t.get("scale_to_int", 1))
        u = u @ torch.block_diag(*[hadamard(block)] * (x.shape[-1] // block))
        step = 1 if "scale_to_int" in t else u.abs().amax(dim=-1, keepdim=True) / 127
        sums = (u / step).round().clamp(-128, 127) @ t["qweight"].T
        return sums * step * t["per_channel_scale"] + t.get("mean_output", 0) + t.get("bias", 0)


def stored_rows(tensors):
    levels = tensors["qweight"]
    if levels.dtype == torch.uint8:
        levels = stored_levels(levels, tensors["tables"])[:, : len(tensors["smooth"])]
    rows = levels.double() * tensors["per_channel_scale"][:, None]
    block = int(tensors["rotation_block"])
    rotation = torch.block_diag(*[hadamard(block)] * (rows.shape[1] // block))
    return rows @ rotation.T * tensors["smooth"]


def with_stored_int8(folder, model=None):
    """The float64 model, by default transformers', with each int8 linear computed as stored."""
    stored = {n: t for file in folder.glob("*.safetensors") for n, t in load_file(file).items()}
    if model is None:
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).double().eval()
        model.load_state_dict(stored, strict=False)
    for name in [name.removesuffix(".qweight") for name in stored if name.endswith(".qweight")]:
        own = {n.removeprefix(f"{name}."): t for n, t in stored.items() if n.startswith(f"{name}.")}
        if isinstance(embedding := model.get_submodule(name), nn.Embedding):
            embedding.weight, name = nn.Parameter(stored_rows(own)), "lm_head"
        model.set_submodule(name, StoredLinear(own))
    return model


def dequantized(folder):
    """The float32 model with the weights that the checkpoint holds, which rounds no input."""
    model = with_stored_int8(folder)
    for name, stored in list(model.named_modules()):
        if isinstance(stored, StoredLinear):
            weight = stored_rows(stored.tensors)
            linear = nn.Linear(*weight.T.shape, bias=False)
            linear.weight = nn.Parameter(weight)
            if "bias" in stored.tensors:
                linear.bias = nn.Parameter(stored.tensors["bias"])
            model.set_submodule(name, linear)
    return model.float()


def rewrite_as_mlu(folder, settings, side_file=False):
    """Quantizes a float model in place. Scales are 16-bit, and o_proj has one for all outputs."""
    tensors, factors = load_file(folder / "model.safetensors"), {}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        weight, prefix = tensors.pop(name), name.removesuffix("weight")
        smooth = factors.setdefault(weight.shape[1], 2.0 ** torch.randint(-1, 2, weight.shape[1:]))
        inputs = settings.get("input_quant_method")
        unsmoothed = settings.get("force_use_weightonly_except_expert") and "experts" not in name
        weight = weight.float() / smooth if inputs and not unsmoothed else weight.float()
        peaks = weight.abs().max()[None] if "o_proj" in name else weight.abs().amax(dim=1)
        scales = (peaks / 126).half()
        new = {"qweight": (weight / scales[:, None]).round().to(torch.int8)}
        if inputs == "per_token":
            new |= {"per_channel_scale": scales, "smooth": smooth.half(), "qzeros": 0 * scales}
        elif inputs == "per_tensor":
            new |= {"per_channel_scale": scales / 32, "scale_to_int": smooth * 32}
        else:
            new |= {"scales": scales}
        if unsmoothed:
            del new["smooth"]
        tensors |= {prefix + suffix: tensor for suffix, tensor in new.items()}
    save_file(tensors, folder / "model.safetensors")
    if side_file:
        (folder / "quantize_config.json").write_text(json.dumps(settings))
    else:
        update_config(folder, quantization_config=settings)
