"""Mllama (Llama 3.2 Vision), on vLLM's encoder-decoder path, with one image or none."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.models.interfaces import SupportsMultiModal
from vllm.model_executor.models.utils import WeightsMapper
from vllm.multimodal import MULTIMODAL_REGISTRY

from vllm_backend_models.building.layer import LayerBuilder
from vllm_backend_models.building.model import DefinedModel
from vllm_backend_models.building.spec_model import NamedTensors
from vllm_backend_models.families.mllama import FAMILY, inputs
from vllm_backend_models.families.mllama.cross_attention import CrossAttention
from vllm_backend_models.families.mllama.vision import encode, vision_model


@MULTIMODAL_REGISTRY.register_processor(
    inputs.Processor, info=inputs.Info, dummy_inputs=inputs.DummyInputs
)
class MllamaForConditionalGeneration(DefinedModel, SupportsMultiModal):
    family = FAMILY
    head = "language_model.lm_head"
    input_only_tokens = 8
    # Transformers can also save it under the names of its own modules.
    hf_to_vllm_mapper = WeightsMapper(
        orig_to_new_prefix={
            "model.language_model.": "language_model.model.",
            "model.vision_model.": "vision_model.",
            "model.multi_modal_projector.": "multi_modal_projector.",
            "lm_head.": "language_model.lm_head.",
        }
    )

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        config = vllm_config.model_config.hf_config
        with SupportsMultiModal._mark_language_model(self, vllm_config):
            super().__init__(vllm_config=vllm_config, prefix=prefix)
        self.vision_model = vision_model(config.vision_config)
        self.multi_modal_projector = ReplicatedLinear(
            config.vision_config.vision_output_dim, self.config.hidden_size, return_bias=False
        )

    @classmethod
    def get_placeholder_str(cls, modality: str, i: int) -> str:
        return "<|image|>"

    def build_layer(self, builder: LayerBuilder, index: int) -> None:
        config = self.config
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        if isinstance(builder.spec.mixer, CrossAttention):
            builder.spec.mixer.build(builder, heads, kv_heads)
            self.without_lora.append(builder.path)
        else:
            builder.attention(heads, kv_heads, config.hidden_size // heads)
        builder.feed_forward(config.intermediate_size)

    def split_linears(self, weights: NamedTensors) -> NamedTensors:
        return self.hf_to_vllm_mapper.apply(weights)

    def embed_multimodal(self, **image_inputs: Any) -> Sequence[Tensor]:
        return encode(self.vision_model, self.multi_modal_projector, **image_inputs)

    def embed_input_ids(self, input_ids: Tensor, *_: Any, **__: Any) -> Tensor:
        return super().embed_input_ids(input_ids)
