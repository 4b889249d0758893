"""How each of llama.cpp's architectures differs from the checkpoints that it is converted from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from vllm_backend_plugin.quantization.gguf.model import GgufModel
from vllm_backend_plugin.quantization.gguf.settings import ModelSettings

Config = dict[str, Any]

_OUTPUT = {"attn_norm": "input_layernorm", "attn_output": "self_attn.o_proj"}
_ATTENTION = _OUTPUT | {f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"}
_HEAD_NORMS = {f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"}
_NORM = {"ffn_norm": "post_attention_layernorm"}
_MLP = {f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")}
_EXPERTS = {f"ffn_{x}_exps": f"mlp.experts.{x}_proj" for x in ("gate", "up", "down")}
_LAYERS_OF_GEMMA2_27B = 46


@dataclass(frozen=True)
class Architecture:
    model_types: tuple[str, ...]
    """Those of the configs that convert to it. The file alone gives the first."""
    model_class: str
    modules: Mapping[str, str]
    """The name in transformers of each module of a layer, by its name in the file."""
    own_config: Callable[[ModelSettings, Config], Config] = lambda *_: {}
    """Gives the rest of the config, from the file and from what all architectures have."""
    interleaves_rotary: bool = False
    """The converter reorders queries and keys, so that the rotary's pairs are neighbours."""
    norm_offset: float = 0
    """The converter adds this to the weight of each norm."""
    overflows_float16: bool = False
    yarn_defaults: Mapping[str, Any] = field(default_factory=dict)


def _llama(settings: ModelSettings, _: Config) -> Config:
    biased = {"attention_bias": "attn_q", "mlp_bias": "ffn_up"}
    return {key: f"blk.0.{name}.bias" in settings.model.tensors for key, name in biased.items()}


def _qwen3_moe(settings: ModelSettings, _: Config) -> Config:
    return {
        "num_experts": settings.size("expert_count"),
        "num_experts_per_tok": settings.size("expert_used_count"),
        "moe_intermediate_size": settings.size("expert_feed_forward_length"),
        "norm_topk_prob": True,
    }


def _phi3(settings: ModelSettings, common: Config) -> Config:
    context = common["max_position_embeddings"]
    return {
        "sliding_window": settings.take("attention.sliding_window", int, 0) or None,
        "original_max_position_embeddings": settings.size(
            "rope.scaling.original_context_length", context
        ),
    }


def _gemma2(settings: ModelSettings, common: Config) -> Config:
    # The file lacks the queries' scale. Only the 27B's is not that of its heads' size.
    is_27b = common["num_hidden_layers"] == _LAYERS_OF_GEMMA2_27B
    share = common["hidden_size"] // common["num_attention_heads"]
    return {
        "query_pre_attn_scalar": share if is_27b else common["head_dim"],
        "sliding_window": settings.size("attention.sliding_window", 4096),
        "attn_logit_softcapping": settings.take("attn_logit_softcapping", float),
        "final_logit_softcapping": settings.take("final_logit_softcapping", float),
    }


def _gpt_oss(settings: ModelSettings, _: Config) -> Config:
    return {
        "num_local_experts": settings.size("expert_count"),
        "num_experts_per_tok": settings.size("expert_used_count"),
        "intermediate_size": settings.size("expert_feed_forward_length"),
        "sliding_window": settings.size("attention.sliding_window"),
    }


ARCHITECTURES = {
    "llama": Architecture(
        ("llama", "mistral"),
        "LlamaForCausalLM",
        _ATTENTION | _NORM | _MLP,
        _llama,
        interleaves_rotary=True,
    ),
    "qwen2": Architecture(("qwen2",), "Qwen2ForCausalLM", _ATTENTION | _NORM | _MLP),
    "qwen3": Architecture(("qwen3",), "Qwen3ForCausalLM", _ATTENTION | _HEAD_NORMS | _NORM | _MLP),
    "qwen3moe": Architecture(
        ("qwen3_moe",),
        "Qwen3MoeForCausalLM",
        _ATTENTION | _HEAD_NORMS | _NORM | _EXPERTS | {"ffn_gate_inp": "mlp.gate"},
        _qwen3_moe,
    ),
    "phi3": Architecture(
        ("phi3",),
        "Phi3ForCausalLM",
        {
            **_OUTPUT,
            **_NORM,
            "attn_qkv": "self_attn.qkv_proj",
            "ffn_up": "mlp.gate_up_proj",
            "ffn_down": "mlp.down_proj",
        },
        _phi3,
    ),
    "gemma2": Architecture(
        ("gemma2",),
        "Gemma2ForCausalLM",
        {
            **_ATTENTION,
            **_MLP,
            "post_attention_norm": "post_attention_layernorm",
            "ffn_norm": "pre_feedforward_layernorm",
            "post_ffw_norm": "post_feedforward_layernorm",
        },
        _gemma2,
        norm_offset=1,
        overflows_float16=True,
    ),
    "gpt-oss": Architecture(
        ("gpt_oss",),
        "GptOssForCausalLM",
        {
            **_ATTENTION,
            **_EXPERTS,
            "attn_sinks": "self_attn.sinks",
            "post_attention_norm": "post_attention_layernorm",
            "ffn_gate_inp": "mlp.router",
        },
        _gpt_oss,
        overflows_float16=True,
        yarn_defaults={"truncate": False},  # Its first files were written before that setting.
    ),
}


def architecture_of(model: GgufModel) -> Architecture:
    name, kind = model.setting("general.architecture", str), model.metadata.get("general.type")
    if kind not in (None, "model"):
        raise ValueError(f"{model.path} is no model: its type is {kind}. Name the model's file.")
    if name not in ARCHITECTURES:
        raise ValueError(
            f"{model.path} has the architecture {name}, which vllm-backend-plugin cannot read from "
            f"GGUF. Serve its Hugging Face checkpoint, or a file of {', '.join(ARCHITECTURES)}."
        )
    return ARCHITECTURES[name]
