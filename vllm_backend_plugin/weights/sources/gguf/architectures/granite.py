"""Granite, GraniteMoE, and Granite 4, which has Mamba2 in most layers."""

from vllm_backend_plugin.weights.sources.gguf.architectures import llama
from vllm_backend_plugin.weights.sources.gguf.architectures.common import (
    ATTENTION,
    FULL,
    KV_HEADS,
    NORMS,
    Architecture,
    Config,
    Shapes,
    attention_shapes,
    expert_counts,
    expert_shapes,
    has_bias,
    layer_count,
    mlp_names,
    mlp_shapes,
    norm_shapes,
    usual_shapes,
)
from vllm_backend_plugin.weights.sources.gguf.architectures.recurrent import (
    restore_convolutions,
    restore_decays,
)
from vllm_backend_plugin.weights.sources.gguf.parameters import Parameter, Parameters
from vllm_backend_plugin.weights.sources.gguf.settings import ModelSettings

_EXPERTS, _ROUTER = "block_sparse_moe.experts", "block_sparse_moe.router.layer"
_MOE_NAMES = NORMS | ATTENTION | mlp_names(_EXPERTS, "_exps") | {"ffn_gate_inp": _ROUTER}
_SHARED_PARTS = "gate_proj", "up_proj", "output_linear"
_HYBRID_NAMES = {
    **_MOE_NAMES,
    **mlp_names("shared_mlp", "", _SHARED_PARTS),
    **mlp_names("shared_mlp", "_shexp", _SHARED_PARTS),
    "ssm_in": "mamba.in_proj",
    "ssm_conv1d": "mamba.conv1d",
    "ssm_dt.bias": "mamba.dt_bias",
    "ssm_a": "mamba.A_log",
    "ssm_d": "mamba.D",
    "ssm_norm": "mamba.norm",
    "ssm_out": "mamba.out_proj",
}
_MAMBA_SIZES = {
    "mamba_d_conv": "ssm.conv_kernel",
    "mamba_d_state": "ssm.state_size",
    "mamba_n_groups": "ssm.group_count",
    "mamba_n_heads": "ssm.time_step_rank",
}
_SHARED_SIZE, _HAS_ROTARY = "expert_shared_feed_forward_length", "rope.scaling.finetuned"


def _common_config(settings: ModelSettings) -> Config:
    kv_heads = settings.shared_size(KV_HEADS, settings.by_layer(KV_HEADS, layer_count(settings)))
    config = llama.llama_config(settings, kv_heads)
    return config | {
        "attention_multiplier": settings.scale("attention.scale", config["head_dim"] ** -0.5),
        "embedding_multiplier": settings.scale("embedding_scale"),
        "residual_multiplier": settings.scale("residual_scale"),
        "logits_scaling": settings.scale("logit_scale"),
    }


def _attention_only(settings: ModelSettings) -> Config:
    """A Granite 4 without Mamba2 converts to these architectures too, with its unused sizes."""
    settings.ignore("ssm.inner_size", *_MAMBA_SIZES.values())
    if not settings.take(_HAS_ROTARY, bool, True):
        raise settings.refusal(_HAS_ROTARY)
    return _common_config(settings)


def _dense(settings: ModelSettings) -> Config:
    config = _attention_only(settings)
    return config | {"intermediate_size": settings.size(_SHARED_SIZE, config["intermediate_size"])}


def _hybrid(settings: ModelSettings) -> Config:
    config = _common_config(settings) | {key: settings.size(x) for key, x in _MAMBA_SIZES.items()}
    inner, kv_heads = (
        settings.size("ssm.inner_size"),
        settings.by_layer(KV_HEADS, layer_count(settings)),
    )
    if inner % config["hidden_size"] or inner % config["mamba_n_heads"]:
        raise settings.refusal("ssm.inner_size")
    if not (has_rotary := settings.take(_HAS_ROTARY, bool, True)):
        settings.assume("attention has no rotary")  # The converter says so of any with Mamba2.
    config |= {"num_local_experts": 0, "num_experts_per_tok": 0}
    settings.ignore("expert_used_count")
    if settings.take("expert_count", int, 0):
        config |= expert_counts(settings, "num_local_experts")
    return config | {
        "layer_types": ["attention" if count else "mamba" for count in kv_heads],
        "position_embedding_type": "rope" if has_rotary else "nope",
        "shared_intermediate_size": settings.size(_SHARED_SIZE, config["intermediate_size"]),
        "mamba_expand": inner // config["hidden_size"],
        "mamba_d_head": inner // config["mamba_n_heads"],
        "mamba_conv_bias": has_bias(settings, "ssm_conv1d"),
        "mamba_proj_bias": has_bias(settings, "ssm_in"),
    }


def _routed_shapes(config: Config) -> Shapes:
    count = config["num_local_experts"]
    return expert_shapes(config, count, path=_EXPERTS, router=_ROUTER) if count else {}


def _moe_shapes(config: Config, _: int) -> Shapes:
    return norm_shapes(config, *NORMS.values()) | attention_shapes(config) | _routed_shapes(config)


def _mamba_shapes(config: Config) -> Shapes:
    width, heads = config["hidden_size"], config["mamba_n_heads"]
    inner = config["mamba_expand"] * width
    channels = inner + 2 * config["mamba_n_groups"] * config["mamba_d_state"]
    return {
        "mamba.in_proj": (inner + channels + heads, width),
        "mamba.conv1d": (channels, 1, config["mamba_d_conv"]),
        "mamba.norm": (inner,),
        "mamba.out_proj": (width, inner),
        **{f"mamba.{name}": (heads,) for name in ("dt_bias", "A_log", "D")},
    }


def _hybrid_shapes(config: Config, index: int) -> Shapes:
    attends = config["layer_types"][index] in ("attention", FULL)
    mixer = attention_shapes(config) if attends else _mamba_shapes(config)
    parts = "input_linear", "output_linear"
    shared = mlp_shapes(config, "shared_mlp", config["shared_intermediate_size"], parts)
    return norm_shapes(config, *NORMS.values()) | mixer | shared | _routed_shapes(config)


def _restore_hybrid(parameters: Parameters, settings: ModelSettings) -> None:
    llama.restore_rotary_order(parameters, settings)
    restore_convolutions(parameters, "conv1d")
    restore_decays(parameters)
    parameters.change(r"\.mamba\.(D|norm\.weight)", Parameter.flattened)
    parameters.join("shared_mlp.gate_proj", "shared_mlp.up_proj", "shared_mlp.input_linear")


ARCHITECTURES = {
    "granite": Architecture(
        {"granite": "GraniteForCausalLM"},
        llama.NAMES,
        _dense,
        usual_shapes,
        llama.restore_rotary_order,
    ),
    "granitemoe": Architecture(
        {"granitemoe": "GraniteMoeForCausalLM"},
        _MOE_NAMES,
        lambda settings: _attention_only(settings) | expert_counts(settings, "num_local_experts"),
        _moe_shapes,
        llama.restore_rotary_order,
    ),
    "granitehybrid": Architecture(
        {"granitemoehybrid": "GraniteMoeHybridForCausalLM"},
        _HYBRID_NAMES,
        _hybrid,
        _hybrid_shapes,
        _restore_hybrid,
    ),
}
