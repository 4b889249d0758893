from dataclasses import replace
from functools import partial
from typing import Any

from vllm_backend_models.blocks.layer_inputs import AddedInput
from vllm_backend_models.families import qwen3, qwen3_moe
from vllm_backend_models.families.qwen2_vl import qwen_tower
from vllm_backend_models.layers.routers import keep_routers_in_float32
from vllm_backend_models.spec import Family, Layer, Mlp


def _layer(config: Any, index: int) -> Layer:
    text = qwen3_moe if config.model_type == "qwen3_vl_moe_text" else qwen3
    return replace(text.FAMILY.layer(config, index), ending=AddedInput(index))


FAMILY = Family(
    "Qwen3-VL",
    architectures=("Qwen3VLForConditionalGeneration", "Qwen3VLMoeForConditionalGeneration"),
    layer=_layer,
    encoders=("visual",),
    tower=qwen_tower(partial(Mlp, up="linear_fc1", down="linear_fc2", gated=False)),
    decoder="language_model.model",
    layer_inputs_argument="deepstack_input_embeds",
    amend_config={"qwen3_vl_moe": lambda config: keep_routers_in_float32(config.text_config)},
)
