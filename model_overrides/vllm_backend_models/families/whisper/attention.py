"""The mixer of Whisper's decoder, which attends to the text so far, and then to the sound."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from vllm_backend_models.batch import Batch
from vllm_backend_models.blocks.linear import Linear, column_linear, row_linear
from vllm_backend_models.blocks.norm import Norm, norm
from vllm_backend_models.mixers.attention import Attention, FusedAttention
from vllm_backend_models.roles import Binder
from vllm_backend_ops.contracts.int8_cache import cache_ops
from vllm_backend_ops.formats.weight import Int8Input


class SelfThenCrossAttention:
    def bind(self, binder: Binder, layer: nn.Module) -> "FusedSelfThenCrossAttention":
        cross: Any = binder.claim(layer, "encoder_attn")
        query = column_linear(cross.q_proj)
        return FusedSelfThenCrossAttention(
            Attention(output="out_proj", rotary=None).bind(binder, layer),
            norm(binder.claim(layer, "encoder_attn_layer_norm"), query.weight.int8_input),
            query,
            column_linear(cross.kv_proj),
            row_linear(cross.out_proj),
            cross.attn,
        )


@dataclass(frozen=True, slots=True)
class FusedSelfThenCrossAttention:
    self_attention: FusedAttention
    norm: Norm
    query: Linear
    key_value: Linear
    output: Linear
    layer: Any

    @property
    def int8_input(self) -> Int8Input | None:
        return self.self_attention.int8_input

    def __call__(
        self,
        batch: Batch,
        hidden_states: Tensor,
        residual: Tensor | None,
        smooth_quant_scale: Tensor | None,
    ) -> Tensor:
        hidden_states = self.self_attention(batch, hidden_states, residual, smooth_quant_scale)
        pages, cache = batch.pages[self.layer.layer_name], self.layer.kv_cache
        if sounds := batch.encoder_outputs:  # Each comes once, with its request's first step.
            slots = torch.split(pages.slot_mapping, list(map(len, sounds)))
            for frames, own in zip(sounds, slots, strict=True):
                cache_ops(cache).write(*self.key_value(frames).chunk(2, dim=1), cache, own)
        normed: Any = self.norm(hidden_states)
        query = self.query(*normed) if self.norm.quantizes else self.query(normed)
        attended = self.layer.impl.scoring.attend(query, cache, pages, pages.seq_lens)
        return self.output(attended, None, hidden_states)
