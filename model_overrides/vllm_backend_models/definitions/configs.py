"""The `model_type`s that transformers lacks, so that their configs need no remote code."""

from collections.abc import Mapping
from typing import Any, ClassVar

from transformers import PreTrainedConfig


class _PlainConfig(PreTrainedConfig):
    """Every key becomes an attribute."""

    defaults: ClassVar[Mapping[str, Any]] = {}

    def __post_init__(self, **keys: Any) -> None:
        for key, default in self.defaults.items():
            setattr(self, key, keys.pop(key, default))
        rope = keys.pop("rope_scaling", None) or keys.pop("rope_parameters", None) or {}
        self.rope_parameters = {
            "rope_type": rope.get("type", "default"),
            "rope_theta": keys.pop("rope_theta", 10_000.0),
            **rope,
        }
        super().__post_init__(**keys)


class HunyuanConfig(_PlainConfig):
    model_type = "hunyuan"
    defaults: ClassVar = {
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 2048,
        "tie_word_embeddings": False,
    }


class MiniCpmConfig(_PlainConfig):
    model_type = "minicpm"
    defaults: ClassVar = {
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 2048,
        "tie_word_embeddings": True,
        "scale_emb": 1,
        "scale_depth": 1,
        "dim_model_base": 1,
    }


class OpenElmConfig(_PlainConfig):
    model_type = "openelm"
    defaults: ClassVar = {
        "activation_fn_name": "swish",
        "ffn_dim_divisor": 256,
        "ffn_with_glu": True,
        "normalization_layer_name": "rms_norm",
        "normalize_qk_projections": False,
        "rms_norm_eps": 1e-6,
    }

    def __post_init__(self, **keys: Any) -> None:
        for theirs, usual in {
            "model_dim": "hidden_size",
            "num_transformer_layers": "num_hidden_layers",
            "max_context_length": "max_position_embeddings",
            "share_input_output_layers": "tie_word_embeddings",
            "rope_freq_constant": "rope_theta",
            "num_kv_heads": "kv_heads_by_layer",  # vLLM takes that name for one number
        }.items():
            if theirs in keys:
                keys[usual] = keys.pop(theirs)
        keys.setdefault("tie_word_embeddings", False)
        if "num_query_heads" in keys:
            keys["num_attention_heads"] = max(keys["num_query_heads"])
            keys["num_key_value_heads"] = max(keys["kv_heads_by_layer"])
        super().__post_init__(**keys)


CONFIGS = (HunyuanConfig, MiniCpmConfig, OpenElmConfig)
