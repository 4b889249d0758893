"""The `qwen3next` architecture, most of whose layers have a gated delta net."""

import torch
from torch import Tensor

from vllm_backend_models.families.qwen3_moe.gguf import experts_config
from vllm_backend_models.gguf.architecture import Architecture, attention_config, layer_count
from vllm_backend_models.gguf.parameters import Parameter, Parameters, joined_rows
from vllm_backend_models.gguf.recurrent import restore_convolutions, restore_decays
from vllm_backend_models.gguf.settings import FULL, Config, ModelSettings
from vllm_backend_models.gguf.tensor_names import (
    ATTENTION,
    EXPERTS,
    HEAD_NORMS,
    NEWER_NORMS,
    mlp_names,
)

_DELTA_NET = {
    "attn_qkv": "in_proj_qkv",
    "attn_gate": "in_proj_z",
    "ssm_beta": "in_proj_b",
    "ssm_alpha": "in_proj_a",
    "ssm_conv1d": "conv1d",
    "ssm_dt.bias": "dt_bias",
    "ssm_a": "A_log",
    "ssm_norm": "norm",
    "ssm_out": "out_proj",
}
MIXERS = (
    NEWER_NORMS | ATTENTION | HEAD_NORMS | {x: f"linear_attn.{y}" for x, y in _DELTA_NET.items()}
)
_SHARED, _SHARED_GATE = "mlp.shared_expert", "mlp.shared_expert_gate"
SPARSE = EXPERTS | mlp_names(_SHARED, "_shexp") | {"ffn_gate_inp_shexp": _SHARED_GATE}
QKVZ, BA = "linear_attn.in_proj_qkvz", "linear_attn.in_proj_ba"


def delta_net_sizes(settings: ModelSettings) -> Config:
    key_heads, value_heads = settings.size("ssm.group_count"), settings.size("ssm.time_step_rank")
    if value_heads % key_heads:
        raise settings.refusal("ssm.time_step_rank")
    return {
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": settings.size("ssm.state_size"),
        "linear_value_head_dim": settings.size("ssm.inner_size") // value_heads,
        "linear_conv_kernel_dim": settings.size("ssm.conv_kernel"),
    }


def delta_net_widths(config: Config) -> tuple[int, int]:
    """Returns the total width of the keys' heads, and that of the values' heads."""
    keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
    values = config["linear_num_value_heads"] * config["linear_value_head_dim"]
    return keys, values


def mixers_config(settings: ModelSettings) -> Config:
    layers, period = layer_count(settings), settings.size("full_attention_interval", 4)
    recurs = [(index + 1) % period for index in range(layers)]
    if settings.has(key := "attention.recurrent_layers"):
        recurs = settings.by_layer(key, layers)
    # Text has the same position in all the sections of the rotary.
    settings.ignore("rope.dimension_sections")
    config = attention_config(settings) | delta_net_sizes(settings)
    config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)  # The default is a quarter.
    return config | {"layer_types": ["linear_attention" if each else FULL for each in recurs]}


def sparse_config(settings: ModelSettings) -> Config:
    settings.ignore("feed_forward_length")  # All its layers have experts.
    shared = {"shared_expert_intermediate_size": settings.size("expert_shared_feed_forward_length")}
    return mixers_config(settings) | experts_config(settings) | shared


def restore_mixers(parameters: Parameters) -> None:
    restore_convolutions(parameters, "conv1d")
    restore_decays(parameters)
    parameters.change_values(r"(?<!linear_attn\.)norm\.weight", lambda weight: weight - 1)
    # The quantizer writes a matrix of one row as a vector.
    parameters.change(rf"{_SHARED_GATE}\.weight", lambda x: x.reshaped(1, *x.flattened().shape))


def _restore(parameters: Parameters, settings: ModelSettings) -> None:
    """Rebuilds `in_proj_qkvz`, whose rows are grouped by key head. Early files store it whole."""
    keys, values = delta_net_widths(sizes := delta_net_sizes(settings))

    def by_key_head(rows: Tensor) -> Tensor:
        parts = rows.split([keys, keys, values, values])
        by_head = [part.unflatten(0, (sizes["linear_num_key_heads"], -1)) for part in parts]
        return torch.cat(by_head, dim=1).flatten(0, 1)

    def joined(qkv: Parameter, gates: Parameter) -> Parameter:
        return joined_rows(qkv, gates).changed(by_key_head)

    restore_mixers(parameters)
    parameters.join("in_proj_qkv", "in_proj_z", "in_proj_qkvz", joined)


ARCHITECTURES = {
    "qwen3next": Architecture(
        {"qwen3_next": "Qwen3NextForCausalLM"},
        MIXERS | SPARSE | {"ssm_in": QKVZ, "ssm_ba": BA},
        sparse_config,
        _restore,
    )
}
