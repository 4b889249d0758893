"""Causal self-attention over the paged cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn
from vllm.model_executor.layers.attention import Attention as AttentionLayer
from vllm.v1.attention.backend import AttentionType

from vllm_backend_models.batch import Batch, Pages
from vllm_backend_models.blocks.linear import Linear, column_linear, row_linear
from vllm_backend_models.blocks.norm import head_norms
from vllm_backend_models.mixers.rotary import Rotary, bind_rotary
from vllm_backend_models.roles import Binder, NotExpressibleError
from vllm_backend_ops.contracts.int8_cache import cache_ops
from vllm_backend_ops.formats.weight import Int8Input


@dataclass(frozen=True)
class Attention:
    """The heads, the window and the other settings of the scores are those of vLLM's `layer`."""

    path: str = "self_attn"
    # The other strings are paths from that one.
    qkv: str = "qkv_proj"
    output: str = "o_proj"
    layer: str = "attn"
    rotary: str | None = "rotary_emb"
    qkv_by_head: bool = False
    """Its outputs are [heads, 3, head size]."""
    head_norms: tuple[str, str] | None = None
    """Names the norms of each query head and of each key head."""
    norm_after_rotary: bool = False
    interleaved_rotary: bool = False
    """This is for transformers' rotary modules. vLLM's own say so themselves."""

    def bind(self, binder: Binder, layer: nn.Module) -> "FusedAttention":
        return FusedAttention(*self._parts(binder, layer))

    def _parts(self, binder: Binder, parent: nn.Module) -> tuple[Any, ...]:
        def role(name: str) -> nn.Module:
            return binder.claim(parent, f"{self.path}.{name}")

        layer = role(self.layer)
        if not isinstance(layer, AttentionLayer) or layer.attn_type != AttentionType.DECODER:
            raise NotExpressibleError(f"{layer} is no causal attention")
        path = self.rotary and f"{self.path}.{self.rotary}"
        rotary = bind_rotary(binder, parent, path, self.interleaved_rotary)
        if self.head_norms:
            norms = head_norms(role(self.head_norms[0]), role(self.head_norms[1]), layer.head_size)
            # Only after the rotary can a key's weight be kept out of the cache.
            if layer.kv_sharing_target_layer_name and not self.norm_after_rotary:
                raise NotExpressibleError("its layers share keys that each norms before the rotary")
            rotary = rotary.with_norms(*norms, self.norm_after_rotary)
        scoring = getattr(layer.impl, "scoring", None)
        linears = column_linear(role(self.qkv)), row_linear(role(self.output))
        ours = scoring if isinstance(scoring, Scoring) else None
        return *linears, self.qkv_by_head, rotary, layer, ours


class Scoring(NamedTuple):
    """Holds a layer's settings for `paged_attention`. Our vLLM backend has one as `scoring`."""

    scale: float
    window: int
    soft_cap: float
    sinks: Tensor | None
    alibi_slopes: Tensor | None

    def attend(
        self, query: Tensor, cache: Tensor, pages: Pages, prefix_lens: Tensor | None = None
    ) -> Tensor:
        rest: Any = pages.query_start_loc, pages.seq_lens, *self, prefix_lens
        return cache_ops(cache).attend(query, cache, pages.block_table_tensor, *rest)


@dataclass(frozen=True, slots=True)
class FusedAttention:
    qkv: Linear
    output: Linear
    by_head: bool
    rotary: Rotary
    layer: AttentionLayer
    scoring: Scoring | None
    """None if the cache belongs to another platform's attention."""

    @property
    def int8_input(self) -> Int8Input | None:
        return self.qkv.weight.int8_input

    @property
    def kv_width(self) -> int:
        return self.layer.num_kv_heads * self.layer.head_size

    def __call__(
        self,
        batch: Batch,
        hidden_states: Tensor,
        residual: Tensor | None,
        smooth_quant_scale: Tensor | None,
    ) -> Any:
        heads = self.split(self.qkv(hidden_states, smooth_quant_scale))
        return self.output(self.attend(batch, *heads), None, residual)

    def split(self, qkv: Tensor) -> Sequence[Tensor]:
        heads, size = self.layer.num_heads, self.layer.head_size
        if self.by_head:
            return qkv.view(-1, heads, 3, size).unbind(2)
        return qkv.split_with_sizes((heads * size, self.kv_width, self.kv_width), -1)

    def attend(self, batch: Batch, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        layer, positions = self.layer, batch.positions
        if self.scoring is None:  # That attention writes its own cache, in the model's dtype.
            heads = *self.rotary.applied(query, key, positions, layer.head_size), value.flatten(1)
            return layer(*(each.to(layer.dtype) for each in heads)).float()
        pages, cache = batch.pages[layer.layer_name], layer.kv_cache
        new = (None, None) if layer.kv_sharing_target_layer_name else (key, value)
        rest: Any = *new, cache, pages.slot_mapping, positions, *self.rotary
        query = cache_ops(cache).rotary_write(query, *rest)
        return self.scoring.attend(query, cache, pages, batch.prefix_lens)
