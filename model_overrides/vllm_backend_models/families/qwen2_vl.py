from collections.abc import Callable
from typing import Any

from torch import Tensor

from vllm_backend_models.mixers.tower_attention import Patches, TowerAttention
from vllm_backend_models.spec import Family, Layer, Mlp, Tower
from vllm_backend_models.towers import by_layer


def _patches(
    cu_seqlens: Tensor, rotary_pos_emb_cos: Tensor, rotary_pos_emb_sin: Tensor, **_: Any
) -> Patches:
    return Patches(cu_seqlens, rotary_pos_emb_cos, rotary_pos_emb_sin)


def qwen_tower(mlp: Callable[[str], Mlp]) -> Tower:
    """Describes any of Qwen's image encoders. `mlp` takes the name of the activation."""
    attention = TowerAttention("attn", "qkv", "proj")
    return Tower(
        "visual.blocks",
        lambda config: Layer(attention, mlp(config.vision_config.hidden_act), "norm1", "norm2"),
        picture_side=448,
        forwards=by_layer(_patches),
        arguments=("x", "cu_seqlens", "rotary_pos_emb_cos", "rotary_pos_emb_sin"),
        caller="visual",
    )


FAMILY = Family(
    "Qwen2-VL",
    architectures=("Qwen2VLForConditionalGeneration",),
    encoders=("visual",),
    tower=qwen_tower(lambda activation: Mlp(activation, up="fc1", down="fc2", gated=False)),
    decoder="language_model.model",
)
