"""Causal self-attention over the paged cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.attention import Attention as AttentionLayer
from vllm.v1.attention.backend import AttentionType

from vllm_backend_models.batch import Batch, Pages
from vllm_backend_models.blocks.linear import Linear, column_linear, row_linear
from vllm_backend_models.blocks.norm import head_norms, norm
from vllm_backend_models.mixers.query_scaling import QueryScaling
from vllm_backend_models.mixers.rotary import Rotary, bind_rotary
from vllm_backend_models.roles import Binder, NotExpressibleError
from vllm_backend_ops import ops
from vllm_backend_ops.contracts.int8_cache import cache_ops
from vllm_backend_ops.formats.weight import Int8Input


@dataclass(frozen=True)
class Attention:
    """The spec of causal attention. Head counts, the window and the scale come from `layer`."""

    kind: ClassVar = AttentionType.DECODER
    path: str = "self_attn"
    # The other strings are paths from that one.
    qkv: str = "qkv_proj"
    output: str = "o_proj"
    layer: str = "attn"
    rotary: str | None = "rotary_emb"
    qkv_by_head: bool = False
    """Whether the outputs of `qkv` are laid out as [heads, 3, head size]."""
    output_gate: bool = False
    """Whether each query head is followed by the gates of its output."""
    head_norms: tuple[str, str | None] | None = None
    """Names the norms of each query head and, unless it makes no keys, of each key head."""
    projection_norms: tuple[str, str] | None = None
    """Names the norms of all the queries together, and of all the keys."""
    value_norm: str | None = None
    """Names a norm of each value head, which has no weight."""
    query_scaling: QueryScaling | None = None
    norm_after_rotary: bool = False
    interleaved_rotary: bool = False
    """Whether a transformers rotary module rotates adjacent pairs. vLLM's say so themselves."""
    rotary_kind: str | None = None
    """The type of layer to ask for, where one of transformers' modules has tables for several."""

    def bind(self, binder: Binder, layer: nn.Module) -> "FusedAttention":
        return FusedAttention(*self._parts(binder, layer))

    def _parts(self, binder: Binder, parent: nn.Module) -> tuple[Any, ...]:
        def role(name: str) -> nn.Module:
            return binder.claim(parent, f"{self.path}.{name}")

        layer = role(self.layer)
        if not isinstance(layer, AttentionLayer) or layer.attn_type != self.kind:
            raise NotExpressibleError(f"{layer} is no {self.kind.value} attention")
        path = self.rotary and f"{self.path}.{self.rotary}"
        rotary = bind_rotary(binder, parent, path, self.interleaved_rotary, self.rotary_kind)
        if self.head_norms:
            query, key = self.head_norms
            norms = head_norms(role(query), role(key or query), layer.head_size)
            # Only after the rotary can a key's weight be kept out of the cache.
            if key and layer.kv_sharing_target_layer_name and not self.norm_after_rotary:
                raise NotExpressibleError("its layers share keys that each norms before the rotary")
            rotary = rotary.with_norms(*norms, self.norm_after_rotary)
        scoring = getattr(layer.impl, "scoring", None)
        linears = column_linear(role(self.qkv)), row_linear(role(self.output))
        ours = scoring if isinstance(scoring, Scoring) else None
        changes = self._qkv_transforms(binder, role, layer.head_size)
        return *linears, self, changes, rotary, layer, ours

    def _qkv_transforms(self, binder: Binder, role: Callable[[str], Any], size: int) -> list[Any]:
        changes: list[Any] = [None] * 3
        if self.projection_norms:
            changes[:2] = (_projection_norm(role(name)) for name in self.projection_norms)
        if self.query_scaling:
            if self.head_norms or self.projection_norms:
                raise NotExpressibleError("its queries are both normed and scaled")
            changes[0] = self.query_scaling.bind(binder)
        if self.value_norm:
            eps = role(self.value_norm).variance_epsilon
            changes[2] = lambda value: ops.head_norm(value.view(len(value), -1, size), None, eps)
        return changes


def _projection_norm(module: nn.Module) -> Callable[[Tensor], Any]:
    # Where ranks share the heads, only the module knows how to gather them.
    return norm(module) if get_tp_group().world_size == 1 else module


class Scoring(NamedTuple):
    """A layer's arguments to `paged_attention`. Our vLLM backend keeps one as `scoring`."""

    scale: float
    window: int
    soft_cap: float
    sinks: Tensor | None
    alibi_slopes: Tensor | None
    relative_biases: Tensor | None = None

    def attend(
        self, query: Tensor, cache: Tensor, pages: Pages, prefix_lens: Tensor | None = None
    ) -> Tensor:
        given: Any = query, cache, pages.block_table_tensor, pages.query_start_loc, pages.seq_lens
        if self.relative_biases is not None:
            given = *given, self.scale, self.relative_biases
            return ops.relative_attention(*given)
        if (lookaheads := pages.mm_prefix_range_tensor) is not None:
            given = *given, lookaheads, self.scale, self.window, self.soft_cap, self.sinks
            return ops.span_attention(*given)
        options = self.scale, self.window, self.soft_cap, self.sinks, self.alibi_slopes
        return cache_ops(cache).attend(*given, *options, prefix_lens)


@dataclass(frozen=True, slots=True)
class FusedAttention:
    qkv: Linear
    output: Linear
    spec: Attention
    changes: Sequence[Callable[[Tensor], Tensor] | None]
    """What the queries, the keys and the values go through before the rotary."""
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
        query, key, value, gates = self._project(hidden_states, smooth_quant_scale)
        attended = self.attend(batch, query, key, value)
        if gates is not None:
            attended = ops.gate(attended.view_as(gates), gates, "sigmoid")
        return self.output(attended, None, residual)

    def write_cache(self, batch: Batch, hidden_states: Tensor, scale: Tensor | None) -> None:
        self._rotate_and_write(batch, self._changed(*self._project(hidden_states, scale)[:3]))

    def _project(self, hidden_states: Tensor, scale: Tensor | None) -> Sequence[Any]:
        """Returns the queries, the keys, the values and any gates of the output."""
        query, key, value = self.split(self.qkv(hidden_states, scale))
        if not self.spec.output_gate:
            return query, key, value, None
        query, gates = query.view(len(query), -1, 2, self.layer.head_size).unbind(2)
        return query, key, value, gates

    def split(self, qkv: Tensor) -> Sequence[Any]:
        heads, size = self.layer.num_heads, self.layer.head_size
        if self.spec.qkv_by_head:
            return qkv.view(-1, heads, 3, size).unbind(2)
        if qkv.shape[1] == heads * size:  # It reads another layer's keys and values.
            return qkv, None, None
        return qkv.tensor_split([-2 * self.kv_width, -self.kv_width], dim=1)

    def attend(self, batch: Batch, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        layer, (query, key, value) = self.layer, self._changed(query, key, value)
        if self.scoring is None:  # That attention writes its own cache, in the model's dtype.
            rotated = self.rotary.applied(query, key, batch.positions, layer.head_size)
            return layer(*(each.to(layer.dtype) for each in (*rotated, value.flatten(1)))).float()
        query = self._rotate_and_write(batch, (query, key, value))
        pages = batch.pages[layer.layer_name]
        return self.scoring.attend(query, layer.kv_cache, pages, batch.prefix_lens)

    def _changed(self, *qkv: Tensor) -> list[Tensor]:
        return [change(x) if change else x for change, x in zip(self.changes, qkv, strict=True)]

    def _rotate_and_write(self, batch: Batch, qkv: Sequence[Tensor]) -> Tensor:
        """Caches the keys and values, unless they are another layer's. Returns the queries."""
        layer, cache = self.layer, self.layer.kv_cache
        new = (None, None) if layer.kv_sharing_target_layer_name else qkv[1:]
        slots = batch.pages[layer.layer_name].slot_mapping
        rest: Any = *new, cache, slots, batch.positions, *self.rotary
        return cache_ops(cache).rotary_write(qkv[0], *rest)
