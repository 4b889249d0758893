from typing import Any

from torch import Tensor

from vllm_backend_models.families import mistral
from vllm_backend_models.mixers.tower_attention import Patches, TowerAttention
from vllm_backend_models.spec import Family, Layer, Mlp, Tower
from vllm_backend_models.towers import by_layer


def _pixtral_layer(config: Any) -> Layer:
    mlp = Mlp(config.vision_config.hidden_act, "feed_forward")
    return Layer(TowerAttention("attention", output="o_proj"), mlp, "attention_norm", "ffn_norm")


def _patches(cos: Tensor, sin: Tensor, starts: Tensor, *_: Any) -> Patches:
    """Transformers gives each angle twice."""
    return Patches(starts, *(each.flatten(0, -2).chunk(2, dim=1)[0] for each in (cos, sin)))


FAMILY = Family(
    "Mistral 3",
    architectures=("Mistral3ForConditionalGeneration",),
    layer=mistral.FAMILY.layer,
    encoders=("vision_tower", "multi_modal_projector"),
    tower=Tower(
        "vision_tower.transformer.layers",
        _pixtral_layer,
        picture_side=448,
        forwards=by_layer(_patches),
        arguments=("hidden_states", "rotary_pos_emb_cos", "rotary_pos_emb_sin", "cu_seqlens"),
        caller="vision_tower.transformer",
    ),
    decoder="language_model.model",
)
