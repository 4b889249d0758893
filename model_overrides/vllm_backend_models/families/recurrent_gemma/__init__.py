"""RecurrentGemma: recurrent blocks, with windowed attention in every few layers."""

from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.layernorm import GemmaRMSNorm
from vllm.model_executor.layers.mamba.mamba_utils import get_temporal_copy_spec
from vllm.model_executor.models.interfaces import HasInnerState, IsHybrid

from vllm_backend_errors import RefusalError
from vllm_backend_models.building.layer import LayerBuilder
from vllm_backend_models.building.model import DefinedModel
from vllm_backend_models.families.recurrent_gemma.rg_lru import RgLru
from vllm_backend_models.mixers.state import STATE_DTYPES
from vllm_backend_models.spec import Attention, Family, Layer, Mlp


def _recurrence(config: Any) -> RgLru:
    width, blocks = config.lru_width, config.num_attention_heads
    if width % blocks:
        raise RefusalError(
            f"lru_width is {width}, which the gates' {blocks} blocks (num_attention_heads) do not "
            "divide. Correct the model's config.json."
        )
    return RgLru("temporal_block", width, blocks, config.conv1d_width)


def _layer(config: Any, index: int) -> Layer:
    recurrent = config.block_types[index % len(config.block_types)] == "recurrent"
    return Layer(
        _recurrence(config) if recurrent else Attention("temporal_block"),
        Mlp(config.hidden_activation, "mlp_block"),
        input_norm="temporal_pre_norm",
        post_norm="channel_pre_norm",
    )


def _default_max_positions(config: Any) -> None:
    if not hasattr(config, "max_position_embeddings"):  # vLLM would assume 2,048.
        config.max_position_embeddings = 32_768


FAMILY = Family(
    "RecurrentGemma",
    architectures=("RecurrentGemmaForCausalLM",),
    layer=_layer,
    final_norm="final_norm",
    # It was trained with this rounding, whatever the dtype.
    embedding_scale=lambda config: torch.tensor(config.hidden_size**0.5).bfloat16().item(),
    definition=f"{__name__}:RecurrentGemmaForCausalLM",
    amend_config={"recurrent_gemma": _default_max_positions},
)


class RecurrentGemmaForCausalLM(DefinedModel, HasInnerState, IsHybrid):
    family = FAMILY
    norm_class = GemmaRMSNorm
    packed_modules_mapping: ClassVar = DefinedModel.packed_modules_mapping | {
        "linear_xy": ["linear_x", "linear_y"]
    }

    def build_layer(self, builder: LayerBuilder, index: int) -> None:
        config = self.config
        if isinstance(builder.spec.mixer, RgLru):
            builder.spec.mixer.build(builder)
        else:
            heads = config.num_attention_heads, config.num_key_value_heads, config.head_dim
            window = {"per_layer_sliding_window": config.attention_window_size}
            builder.attention(*heads, bias=config.attention_bias, output_bias=True, **window)
        builder.feed_forward(config.intermediate_size // 2, bias=True)

    @classmethod
    def get_mamba_state_shape_from_config(
        cls, vllm_config: VllmConfig
    ) -> tuple[tuple[int, ...], ...]:
        return _recurrence(vllm_config.model_config.hf_text_config).state_shapes(vllm_config)

    @classmethod
    def get_mamba_state_dtype_from_config(cls, vllm_config: VllmConfig) -> tuple[torch.dtype, ...]:
        return STATE_DTYPES

    @classmethod
    def get_mamba_state_copy_funcs(cls, mamba_types: Iterable[Any]) -> dict[Any, tuple[Any, ...]]:
        """Tells prefix caching to copy each of a state's two parts whole."""
        return dict.fromkeys(mamba_types, (get_temporal_copy_spec,) * 2)
