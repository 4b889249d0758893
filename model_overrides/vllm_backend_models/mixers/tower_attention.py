"""Attention among the patches of one image, or the frames of one sound. It keeps no cache."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.attention import MMEncoderAttention

from vllm_backend_models.blocks.linear import Linear, column_linear, row_linear
from vllm_backend_models.mixers.whole_attention import attend_to_all
from vllm_backend_models.roles import Binder, NotExpressibleError
from vllm_backend_ops.formats.weight import Int8Input


class TowerAttention:
    def bind(self, binder: Binder, layer: nn.Module) -> "FusedTowerAttention":
        qkv, output, scores = (
            binder.claim(layer, f"self_attn.{role}") for role in ("qkv_proj", "out_proj", "attn")
        )
        if not isinstance(scores, MMEncoderAttention):
            raise NotExpressibleError(f"{scores} is no attention of an image or audio encoder")
        linears = column_linear(qkv), row_linear(output)
        return FusedTowerAttention(*linears, scores.head_size, scores.scale)


@dataclass(frozen=True, slots=True)
class FusedTowerAttention:
    qkv: Linear
    output: Linear
    head_size: int
    scale: float

    @property
    def int8_input(self) -> Int8Input | None:
        return self.qkv.weight.int8_input

    def __call__(
        self,
        batch: Any,
        hidden_states: Tensor,
        residual: Tensor | None,
        smooth_quant_scale: Tensor | None,
    ) -> Tensor:
        qkv = self.qkv(hidden_states, smooth_quant_scale)
        query, key, value = qkv.view(len(qkv), 3, -1, self.head_size).unbind(1)
        starts = torch.tensor([0, len(qkv)])
        attended = attend_to_all(query, key, value, starts, starts, self.scale)
        return self.output(attended, None, residual)
