"""Attention among the patches of one image, or the frames of one sound. It keeps no cache."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.attention import MMEncoderAttention
from vllm.model_executor.layers.linear import QKVParallelLinear

from vllm_backend_models.blocks.linear import Linear, column_linear, row_linear
from vllm_backend_models.mixers.whole_attention import attend_to_all
from vllm_backend_models.roles import Binder, NotExpressibleError
from vllm_backend_ops import ops
from vllm_backend_ops.formats.weight import Int8Input


@dataclass(frozen=True)
class Patches:
    """Where the patches lie, in an encoder that takes images of any size."""

    starts: Tensor
    """The first row of each image or window, and then the count of rows."""
    cos: Tensor
    sin: Tensor
    """Each patch's angles, as [patches, head size / 2]. They rotate the halves of a head."""

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, **head_norms: Any
    ) -> Tensor:
        """`head_norms` are those of `rotary_cache_write`."""
        write = partial(
            ops.rotary_cache_write,
            positions=torch.arange(len(query), device=query.device),
            cos_sin=torch.cat([self.cos, self.sin], dim=1).float(),
            **head_norms,
        )
        return attend_to_all(query, key, value, self.starts, self.starts, scale, write=write)


@dataclass(frozen=True)
class TowerAttention:
    path: str = "self_attn"
    # These two are paths from that one.
    qkv: str = "qkv_proj"
    output: str = "out_proj"

    def bind(self, binder: Binder, layer: nn.Module) -> "FusedTowerAttention":
        qkv, output, scores = (
            binder.claim(layer, f"{self.path}.{role}") for role in (self.qkv, self.output, "attn")
        )
        if not isinstance(scores, MMEncoderAttention):
            raise NotExpressibleError(f"{scores} is no attention of an image or audio encoder")
        if not isinstance(qkv, QKVParallelLinear) and qkv.tp_size != 1:
            raise NotExpressibleError("its ranks do not share its projections by head")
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
        """The `batch` is the `Patches`, or None for one item with no rotary."""
        qkv = self.qkv(hidden_states, smooth_quant_scale)
        query, key, value = qkv.view(len(qkv), 3, -1, self.head_size).unbind(1)
        if batch:
            attended = batch.attend(query, key, value, self.scale)
        else:
            starts = torch.tensor([0, len(qkv)])
            attended = attend_to_all(query, key, value, starts, starts, self.scale)
        return self.output(attended, None, residual)
