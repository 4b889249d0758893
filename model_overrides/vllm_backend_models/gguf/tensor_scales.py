"""The scales of whole tensors, which a GGUF file holds beside its NVFP4 weights."""

import torch

from vllm_backend_models.gguf.parameters import Parameter, Parameters, misfit


def apply_tensor_scales(parameters: Parameters) -> None:
    """Joins each `.scale` to its weight. Those of inputs and of the KV cache are not needed."""
    for name in parameters.matching(r"\.(input|k|v)_scale"):
        del parameters[name]
    by_stored_name = {each.stored.name: name for name, each in parameters.items()}
    for name, weight in list(parameters.items()):
        own = by_stored_name.get(f"{weight.stored.name.removesuffix('.weight')}.scale")
        if weight.type_name != "NVFP4" or own is None:
            continue
        scale = parameters.pop(own)
        if scale.shape != (weight.shape[:-2] or (1,)) or scale.is_quantized:
            raise misfit(scale, weight)
        parameters[name] = Parameter.of(weight.stored, scale=scale.stored)
        # Gemma4's router has a factor for each expert, which the converter has folded into this.
        if not own.endswith(".scale"):
            parameters[own] = scale.changed(torch.ones_like)
