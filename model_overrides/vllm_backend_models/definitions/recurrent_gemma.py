"""RecurrentGemma: recurrent blocks, with windowed attention in every few layers."""

from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.layernorm import GemmaRMSNorm
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, RowParallelLinear
from vllm.model_executor.layers.mamba.mamba_utils import get_temporal_copy_spec
from vllm.model_executor.models.interfaces import HasInnerState, IsHybrid

from vllm_backend_models.definitions.base import DefinedModel
from vllm_backend_models.definitions.builder import LayerBuilder, place
from vllm_backend_models.families.recurrent_gemma import RECURRENT_GEMMA
from vllm_backend_models.recurrent_state import STATE_DTYPES, RecurrentState

_BLOCK = RECURRENT_GEMMA.recurrent_block


class RecurrentGemmaForCausalLM(DefinedModel, HasInnerState, IsHybrid):
    family = RECURRENT_GEMMA
    norm_class = GemmaRMSNorm
    packed_modules_mapping: ClassVar = DefinedModel.packed_modules_mapping | {
        "linear_xy": ["linear_x", "linear_y"]
    }

    def build_layer(self, builder: LayerBuilder, index: int) -> None:
        config = self.config
        if config.block_types[index % len(config.block_types)] == "recurrent":
            self._build_recurrence(builder)
        else:
            builder.attention(
                config.num_attention_heads,
                config.num_key_value_heads,
                config.head_dim,
                bias=config.attention_bias,
                output_bias=True,
                per_layer_sliding_window=config.attention_window_size,
            )
        builder.mlp(RECURRENT_GEMMA.mlp, config.intermediate_size // 2, bias=True)

    def _build_recurrence(self, builder: LayerBuilder) -> None:
        config = self.config
        outer, width = config.hidden_size, config.lru_width
        size, left_over = divmod(width, config.num_attention_heads)
        if left_over:
            raise ValueError(
                f"lru_width is {width}, which the gates' {config.num_attention_heads} blocks "
                "(num_attention_heads) do not divide. Correct the model's config.json."
            )
        blocks = builder.share(config.num_attention_heads, "gate blocks")
        builder.linear(
            MergedColumnParallelLinear, f"{_BLOCK}.linear_xy", outer, [width] * 2, bias=True
        )
        builder.linear(RowParallelLinear, f"{_BLOCK}.linear_out", width, outer, bias=True)
        for name, shape in {
            "conv_1d.weight": (blocks * size, 1, config.conv1d_width),
            "conv_1d.bias": (blocks * size,),
            "rg_lru.recurrent_param": (blocks * size,),
            "rg_lru.input_gate_weight": (blocks, size, size),
            "rg_lru.input_gate_bias": (blocks, size),
            "rg_lru.recurrent_gate_weight": (blocks, size, size),
            "rg_lru.recurrent_gate_bias": (blocks, size),
        }.items():
            builder.split_parameter(f"{_BLOCK}.{name}", *shape)
        shapes = self.get_mamba_state_shape_from_config(builder.vllm_config)
        state = RecurrentState(builder.vllm_config, f"{builder.prefix}.{_BLOCK}.state", shapes)
        place(builder.layer, f"{_BLOCK}.state", state)

    @classmethod
    def get_mamba_state_shape_from_config(
        cls, vllm_config: VllmConfig
    ) -> tuple[tuple[int, ...], ...]:
        config = vllm_config.model_config.hf_text_config
        width = config.lru_width // vllm_config.parallel_config.tensor_parallel_size
        return (config.conv1d_width - 1, width), (width,)

    @classmethod
    def get_mamba_state_dtype_from_config(cls, vllm_config: VllmConfig) -> tuple[torch.dtype, ...]:
        return STATE_DTYPES

    @classmethod
    def get_mamba_state_copy_funcs(cls, mamba_types: Iterable[Any]) -> dict[Any, tuple[Any, ...]]:
        """How prefix caching copies a state: each of its two parts whole."""
        return dict.fromkeys(mamba_types, (get_temporal_copy_spec,) * 2)
