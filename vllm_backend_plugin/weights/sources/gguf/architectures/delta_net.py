"""Qwen3-Next and Qwen3.5, most of whose layers have a gated delta net in the place of attention."""

from functools import partial

import torch
from torch import Tensor

from vllm_backend_plugin.weights.sources.gguf.architectures.common import (
    ATTENTION,
    EXPERTS,
    FULL,
    HEAD_NORMS,
    MLP,
    NEWER_NORMS,
    Architecture,
    Config,
    Shapes,
    attention_config,
    attention_shapes,
    layer_count,
    mlp_names,
    mlp_shapes,
    norm_shapes,
)
from vllm_backend_plugin.weights.sources.gguf.architectures.qwen import (
    experts_config,
    routed_shapes,
)
from vllm_backend_plugin.weights.sources.gguf.architectures.recurrent import (
    restore_convolutions,
    restore_decays,
)
from vllm_backend_plugin.weights.sources.gguf.parameters import Parameter, Parameters, joined_rows
from vllm_backend_plugin.weights.sources.gguf.settings import ModelSettings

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
_MIXERS = (
    NEWER_NORMS | ATTENTION | HEAD_NORMS | {x: f"linear_attn.{y}" for x, y in _DELTA_NET.items()}
)
_SHARED, _SHARED_GATE = "mlp.shared_expert", "mlp.shared_expert_gate"
_SPARSE = EXPERTS | mlp_names(_SHARED, "_shexp") | {"ffn_gate_inp_shexp": _SHARED_GATE}
_QKVZ, _BA = "linear_attn.in_proj_qkvz", "linear_attn.in_proj_ba"


def _sizes(settings: ModelSettings) -> Config:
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


def _widths(config: Config) -> tuple[int, int]:
    """Returns those of all the keys, and of all the values."""
    keys, values = (
        config[f"linear_num_{x}_heads"] * config[f"linear_{x}_head_dim"] for x in ("key", "value")
    )
    return keys, values


def _config(settings: ModelSettings) -> Config:
    layers, period = layer_count(settings), settings.size("full_attention_interval", 4)
    recurs = [(index + 1) % period for index in range(layers)]
    if settings.has(key := "attention.recurrent_layers"):
        recurs = settings.by_layer(key, layers)
    # Text has the same position in all the sections of the rotary.
    settings.ignore("rope.dimension_sections")
    config = attention_config(settings) | _sizes(settings)
    config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)  # The default is a quarter.
    return config | {"layer_types": ["linear_attention" if each else FULL for each in recurs]}


def _dense_config(settings: ModelSettings) -> Config:
    return _config(settings) | {"intermediate_size": settings.size("feed_forward_length")}


def _sparse_config(settings: ModelSettings) -> Config:
    settings.ignore("feed_forward_length")  # All its layers have experts.
    shared = {"shared_expert_intermediate_size": settings.size("expert_shared_feed_forward_length")}
    return _config(settings) | experts_config(settings) | shared


def _delta_net_shapes(config: Config) -> Shapes:
    width, heads = config["hidden_size"], config["linear_num_value_heads"]
    keys, values = _widths(config)
    rows = {"qkv": 2 * keys + values, "z": values, "b": heads, "a": heads}
    if config["model_type"] == "qwen3_next":
        rows = {"qkvz": rows["qkv"] + rows["z"], "ba": 2 * heads}
    shapes: Shapes = {
        **{f"in_proj_{name}": (count, width) for name, count in rows.items()},
        **dict.fromkeys(["dt_bias", "A_log"], (heads,)),
        "conv1d": (2 * keys + values, 1, config["linear_conv_kernel_dim"]),
        "norm": (config["linear_value_head_dim"],),
        "out_proj": (width, values),
    }
    return {f"linear_attn.{name}": shape for name, shape in shapes.items()}


def _shapes(config: Config, index: int) -> Shapes:
    shapes = norm_shapes(config, *NEWER_NORMS.values())
    if config["layer_types"][index] == FULL:
        shapes |= attention_shapes(config, head_norms=True)
        queries, width = shapes["self_attn.q_proj"]
        shapes["self_attn.q_proj"] = 2 * queries, width  # It also gives the output's gates.
    else:
        shapes |= _delta_net_shapes(config)
    if config["model_type"] == "qwen3_5_text":
        return shapes | mlp_shapes(config)
    shared = mlp_shapes(config, _SHARED, config["shared_expert_intermediate_size"])
    return shapes | routed_shapes(config) | shared | {_SHARED_GATE: (1, config["hidden_size"])}


def _restore_common(parameters: Parameters) -> None:
    restore_convolutions(parameters, "conv1d")
    restore_decays(parameters)
    parameters.change_values(r"(?<!linear_attn\.)norm\.weight", lambda weight: weight - 1)
    # The quantizer writes a matrix of one row as a vector.
    parameters.change(rf"{_SHARED_GATE}\.weight", lambda x: x.reshaped(1, *x.flattened().shape))


def _restore_next(parameters: Parameters, settings: ModelSettings) -> None:
    """The original has a key head's queries, keys, values and gates together, as early files do."""
    keys, values = _widths(sizes := _sizes(settings))

    def by_key_head(rows: Tensor) -> Tensor:
        parts = rows.split([keys, keys, values, values])
        by_head = [part.unflatten(0, (sizes["linear_num_key_heads"], -1)) for part in parts]
        return torch.cat(by_head, dim=1).flatten(0, 1)

    def joined(qkv: Parameter, gates: Parameter) -> Parameter:
        return joined_rows(qkv, gates).changed(by_key_head)

    _restore_common(parameters)
    parameters.join("in_proj_qkv", "in_proj_z", "in_proj_qkvz", joined)


def _restore_3_5(parameters: Parameters, settings: ModelSettings) -> None:
    """The converter puts the first value head of each key head first, then each second, and on."""
    keys, values = _widths(sizes := _sizes(settings))
    key_heads = sizes["linear_num_key_heads"]
    group = sizes["linear_num_value_heads"] // key_heads
    _restore_common(parameters)
    parameters.split("in_proj_qkvz", "in_proj_qkv", "in_proj_z", 2 * keys + values)
    parameters.split("in_proj_ba", "in_proj_b", "in_proj_a")
    if group == 1:
        return

    def by_key_head(rows: Tensor, first: int = 0) -> Tensor:
        heads = rows[first:].unflatten(0, (group, key_heads, -1))
        return torch.cat([rows[:first], heads.transpose(0, 1).flatten(0, 2)])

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


ARCHITECTURES = {
    "qwen3next": Architecture(
        {"qwen3_next": "Qwen3NextForCausalLM"},
        _MIXERS | _SPARSE | {"ssm_in": _QKVZ, "ssm_ba": _BA},
        _sparse_config,
        _shapes,
        _restore_next,
    ),
    "qwen35": Architecture(
        {"qwen3_5_text": "Qwen3_5ForCausalLM"},
        _MIXERS | MLP | {"attn_qkv_gate": _QKVZ, "ssm_beta_alpha": _BA},
        _dense_config,
        _shapes,
        _restore_3_5,
    ),
    "qwen35moe": Architecture(
        {"qwen3_5_moe_text": "Qwen3_5MoeForCausalLM"},
        _MIXERS | _SPARSE,
        _sparse_config,
        _shapes,
        _restore_3_5,
    ),
}
