from typing import Any

from vllm_backend_models.mixers.tower_attention import TowerAttention
from vllm_backend_models.spec import Family, Layer, Mlp, Tower


def siglip_layer(config: Any) -> Layer:
    mlp = Mlp(config.vision_config.hidden_act, up="fc1", down="fc2", gated=False)
    return Layer(TowerAttention(), mlp, "layer_norm1", "layer_norm2")


FAMILY = Family(
    "SmolVLM",
    architectures=("Idefics3ForConditionalGeneration", "SmolVLMForConditionalGeneration"),
    encoders=("model.vision_model", "model.connector"),
    tower=Tower("model.vision_model.encoder", siglip_layer, one_tile={"do_image_splitting": False}),
    decoder="model.text_model",
)
