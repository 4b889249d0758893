"""vLLM's attention backend interface, on the paged attention op."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionType,
    MultipleOf,
)
from vllm.v1.kv_cache_interface import KVCacheLayout

from vllm_backend_errors import RefusalError
from vllm_backend_models.batch import Pages, PagesBuilder
from vllm_backend_models.mixers.attention import Scoring
from vllm_backend_models.mixers.whole_attention import attend_to_all
from vllm_backend_ops.contracts.int8_cache import SCALE_BYTES, cache_ops

BLOCK_SIZE_STEP = 16


class PagedAttentionBackend(AttentionBackend):
    supported_dtypes: ClassVar = [torch.float32, torch.bfloat16, torch.float16]
    supported_kv_cache_dtypes: ClassVar = ["auto", "bfloat16", "float16", "int8_per_token_head"]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # vLLM's name for every backend that is not its own

    @staticmethod
    def get_impl_cls() -> type["PagedAttention"]:
        return PagedAttention

    @staticmethod
    def get_builder_cls() -> type[PagesBuilder]:
        return PagesBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(BLOCK_SIZE_STEP)]

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return 2 * BLOCK_SIZE_STEP  # longer runs of memory, at little cost to prefix caching

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        if not spec.kv_quant_mode.is_per_token_head:
            return spec
        return replace(spec, state_content_bytes=2 * spec.head_size + SCALE_BYTES)

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.LBHNC,)

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        # Mllama's and Whisper's mixers read their cross-attention caches themselves.
        return attn_type != AttentionType.ENCODER

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


class PagedAttention(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        sinks: Tensor | None = None,
    ) -> None:
        self.in_encoder = attn_type == AttentionType.ENCODER_ONLY
        if self.in_encoder and (logits_soft_cap or alibi_slopes or sinks is not None):
            raise RefusalError(
                "vllm-backend-plugin does not support an encoder with ALiBi, sinks or soft caps. "
                "Serve one with plain attention, as BERT has."
            )
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = float(scale)
        self.num_kv_heads = num_kv_heads
        self.kv_cache_dtype = kv_cache_dtype
        self.owns_cache = kv_sharing_target_layer_name is None
        slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        self.scoring = Scoring(self.scale, sliding_window or 0, logits_soft_cap or 0, sinks, slopes)

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        if (sinks := self.scoring.sinks) is not None:
            self.scoring = self.scoring._replace(sinks=sinks.float())

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Pages | None,
        output: Tensor,
        output_scale: None = None,
        output_block_scale: None = None,
    ) -> Tensor:
        """Serves the models that keep vLLM's forward. Tensors are [tokens, heads, head size]."""
        if attn_metadata is None:  # vLLM is probing the model, and has no cache yet
            return output.zero_()
        if self.in_encoder:
            starts = attn_metadata.query_start_loc
            attended = attend_to_all(
                query, key, value, starts, starts, self.scale, self.scoring.window
            )
            return output.copy_(attended.view_as(output))
        if self.owns_cache:
            cache_ops(kv_cache).write(key, value, kv_cache, attn_metadata.slot_mapping)
        attended = self.scoring.attend(query.flatten(1), kv_cache, attn_metadata)
        return output.copy_(attended.view_as(output))
