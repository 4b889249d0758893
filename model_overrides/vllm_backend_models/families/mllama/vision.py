"""Transformers' vision encoder, with its linears and its attention on our ops."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, MllamaVisionModel
from vllm.model_executor.layers.conv import Conv2dLayer
from vllm.model_executor.layers.linear import ReplicatedLinear

from vllm_backend_models.mixers.whole_attention import attend_to_all

_ATTENTION = "vllm_backend_mllama"


def vision_model(config: Any) -> nn.Module:
    AttentionInterface.register(_ATTENTION, _attend)
    with torch.device("meta"):
        model = MllamaVisionModel(config := copy.deepcopy(config))
    config._attn_implementation = _ATTENTION
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Linear):
            sizes, bias = (module.in_features, module.out_features), module.bias is not None
            model.set_submodule(name, ReplicatedLinear(*sizes, bias=bias, return_bias=False))
    patch = config.patch_size
    model.patch_embedding = Conv2dLayer(
        config.num_channels, config.hidden_size, patch, patch, bias=False
    )
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter.is_meta:
                empty = nn.Parameter(torch.empty(parameter.shape), requires_grad=False)
                setattr(module, name, empty)
    return model


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    scaling: float,
    **_: Any,
) -> tuple[Tensor, None]:
    """Attends in one image, [1, heads, patches, head size]. Only padding cannot see padding."""
    query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
    padding, attended = mask[0, 0].diagonal() < 0, query.new_empty(query.shape).flatten(1)
    for rows, keys in ((~padding, slice(None)), (padding, ~padding)):
        parts = query[rows], key[keys], value[keys]
        query_starts, key_starts = (torch.tensor([0, len(each)]) for each in parts[:2])
        attended[rows] = attend_to_all(*parts, query_starts, key_starts, scaling)
    return attended[None], None


def encode(
    model: nn.Module,
    projector: nn.Module,
    pixel_values: Tensor,
    aspect_ratio_ids: Tensor,
    aspect_ratio_mask: Tensor,
) -> Sequence[Tensor]:
    """Each image's states, with one more column: 1 for its own tiles, and 0 for the padding."""
    encoded = []
    for pixels, ratio, tiles in zip(pixel_values, aspect_ratio_ids, aspect_ratio_mask, strict=True):
        states = projector(model(pixels[None], ratio[None], tiles[None]).last_hidden_state[0, 0])
        own = tiles[0, :, None, None].expand(-1, states.shape[1], 1)
        encoded.append(torch.cat([states, own.to(states)], dim=-1).flatten(0, 1))
    return encoded
