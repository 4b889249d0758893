"""The `qwen35` and `qwen35moe` architectures, which differ little from Qwen3-Next's."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm_backend_models.families.qwen3_next.gguf import (
    BA,
    MIXERS,
    QKVZ,
    SPARSE,
    delta_net_sizes,
    delta_net_widths,
    mixers_config,
    restore_mixers,
    sparse_config,
)
from vllm_backend_models.gguf.architecture import Architecture
from vllm_backend_models.gguf.parameters import Parameter, Parameters
from vllm_backend_models.gguf.settings import Config, ModelSettings
from vllm_backend_models.gguf.tensor_names import MLP


def _dense_config(settings: ModelSettings) -> Config:
    return mixers_config(settings) | {"intermediate_size": settings.size("feed_forward_length")}


def _by_key_head(key_heads: int, group: int, rows: Tensor, first: int = 0) -> Tensor:
    """Regroups the value heads by key head. GGUF has each group's first, then each second, etc."""
    heads = rows[first:].unflatten(0, (group, key_heads, -1))
    return torch.cat([rows[:first], heads.transpose(0, 1).flatten(0, 2)])


def _restore(parameters: Parameters, settings: ModelSettings) -> None:
    keys, values = delta_net_widths(sizes := delta_net_sizes(settings))
    key_heads = sizes["linear_num_key_heads"]
    group = sizes["linear_num_value_heads"] // key_heads
    restore_mixers(parameters)
    parameters.split("in_proj_qkvz", "in_proj_qkv", "in_proj_z", 2 * keys + values)
    parameters.split("in_proj_ba", "in_proj_b", "in_proj_a")
    if group == 1:
        return

    by_key_head = partial(_by_key_head, key_heads, group)

    def input_order(_: int | None) -> Tensor:
        return by_key_head(torch.arange(values)).argsort().int()

    parameters.change_values(r"\.(in_proj_[zba]\.weight|dt_bias|A_log)", by_key_head)
    parameters.change_values(
        r"\.(in_proj_qkv|conv1d)\.weight", partial(by_key_head, first=2 * keys)
    )
    for name in parameters.matching(r"\.out_proj\.weight"):
        if (output := parameters[name]).is_quantized:
            # A block may span two heads, so its columns stay, and the inputs are reordered.
            order = Parameter(output.stored, (values,), "I32", input_order)
            parameters[name.replace(".weight", ".input_order")] = order
        else:
            parameters[name] = output.changed(lambda weight: by_key_head(weight.T).T.contiguous())


def _restore_adapter(factors: Parameters, config: Any) -> None:
    key_heads, (keys, _) = config.linear_num_key_heads, delta_net_widths(config.to_dict())
    by_key_head = partial(_by_key_head, key_heads, config.linear_num_value_heads // key_heads)
    factors.change_values(r"\.in_proj_[zba]\.lora_b", by_key_head)
    factors.change_values(r"\.in_proj_qkv\.lora_b", partial(by_key_head, first=2 * keys))
    factors.change_values(r"\.out_proj\.lora_a", lambda matrix: by_key_head(matrix.T).T)


ARCHITECTURES = {
    "qwen35": Architecture(
        {"qwen3_5_text": "Qwen3_5ForCausalLM"},
        MIXERS | MLP | {"attn_qkv_gate": QKVZ, "ssm_beta_alpha": BA},
        _dense_config,
        _restore,
        restore_adapter=_restore_adapter,
    ),
    "qwen35moe": Architecture(
        {"qwen3_5_moe_text": "Qwen3_5MoeForCausalLM"},
        MIXERS | SPARSE,
        sparse_config,
        _restore,
        restore_adapter=_restore_adapter,
    ),
}
