"""An encoder's self-attention, on packed sequences. Its keys last for only one layer."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import nn
from vllm.v1.attention.backend import AttentionType

from vllm_backend_models.batch import Batch
from vllm_backend_models.mixers.attention import Attention, FusedAttention
from vllm_backend_models.mixers.whole_attention import empty_cache, lay_out, looking_ahead
from vllm_backend_models.roles import Binder


@dataclass(frozen=True)
class EncoderAttention(Attention):
    kind: ClassVar = AttentionType.ENCODER_ONLY

    def bind(self, binder: Binder, layer: nn.Module) -> FusedAttention:
        def start() -> _SharedCache:
            binder.before_step.append(cache := _SharedCache())
            return cache

        fused = super().bind(binder, layer)
        if fused.scoring:
            binder.shared(_SharedCache, start).layers.append((fused.layer, fused.scoring.window))
        return fused


class _SharedCache:
    """A step hook that gives all the layers one float32 KV cache, which each overwrites."""

    def __init__(self) -> None:
        self.layers: list[tuple[Any, int]] = []

    def __call__(self, batch: Batch) -> Batch:
        starts = next(iter(batch.pages.values())).query_start_loc
        whole, blocks = lay_out(starts, starts)
        windows = {window for _, window in self.layers}
        pages = {window: looking_ahead(whole, window) if window else whole for window in windows}
        first, like = self.layers[0][0], starts.new_empty(0, dtype=torch.float32)
        cache = empty_cache(like, blocks, first.num_kv_heads, first.head_size)
        for layer, _ in self.layers:
            layer.kv_cache = cache
        by_layer = {layer.layer_name: pages[window] for layer, window in self.layers}
        return replace(batch, pages=by_layer, prefix_lens=whole.seq_lens, replayable=False)
