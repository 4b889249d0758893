from typing import Any

from transformers import PreTrainedConfig


class HunyuanConfig(PreTrainedConfig):
    """Hunyuan-Large's `model_type`, which transformers lacks. Every key becomes an attribute."""

    model_type = "hunyuan"

    def __init__(self, **keys: Any) -> None:
        defaults = {
            "hidden_act": "silu",
            "rms_norm_eps": 1e-5,
            "max_position_embeddings": 2048,
            "tie_word_embeddings": False,
        }
        for key, default in defaults.items():
            setattr(self, key, keys.pop(key, default))
        rope = keys.pop("rope_scaling", None) or keys.pop("rope_parameters", None) or {}
        self.rope_parameters = {
            "rope_type": rope.get("type", "default"),
            "rope_theta": keys.pop("rope_theta", 10_000.0),
            **rope,
        }
        super().__init__(**keys)
