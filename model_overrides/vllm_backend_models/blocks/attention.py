from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from torch import Tensor, nn
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backend import AttentionType

from vllm_backend_models.blocks.linear import Linear
from vllm_backend_models.blocks.rotary import Rotary
from vllm_backend_models.family import NotExpressibleError
from vllm_backend_models.kv_sharing import KvStates
from vllm_backend_ops import ops


@runtime_checkable
class RotaryAttentionImpl(Protocol):
    """A vLLM attention implementation that applies the rotary as it writes the cache."""

    def forward_with_rotary(
        self,
        layer: Attention,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        positions: Tensor,
        rotary: Rotary,
    ) -> Tensor: ...


def attention_layer(module: nn.Module) -> Attention:
    if not isinstance(module, Attention) or module.attn_type != AttentionType.DECODER:
        raise NotExpressibleError(f"{module} is no causal attention")
    return module


def attender(layer: Attention) -> Callable[..., Tensor]:
    ours = isinstance(layer.impl, RotaryAttentionImpl)
    return layer.impl.forward_with_rotary if ours else _on_another_backend


def _on_another_backend(
    layer: Attention, query: Tensor, key: Tensor, value: Tensor, positions: Tensor, rotary: Rotary
) -> Tensor:
    """Another platform's attention has a cache of its own layout, and takes the model's dtype."""
    no_cache = query.new_empty(0, 1, 16, 2 * layer.head_size)

    def turned(x: Tensor, norm: Tensor | None) -> Tensor:
        settings = rotary.cos_sin, rotary.interleaved, norm, None, rotary.norm_eps
        return ops.rotary_cache_write(
            x, None, None, no_cache, positions, positions, *settings, rotary.norm_after_rotary
        )

    heads = turned(query, rotary.query_norm), turned(key, rotary.key_norm), value.flatten(1)
    return layer(*(each.to(layer.dtype) for each in heads)).float()


@dataclass(frozen=True, slots=True)
class SelfAttention:
    input: Linear
    """Gives queries, keys and values; or only queries, in a layer that is given the others."""
    by_head: bool
    """Its outputs are [heads, 3, head size]."""
    rotary: Rotary
    layer: Attention
    output: Linear
    attend: Callable[..., Tensor]

    @property
    def kv_width(self) -> int:
        return self.layer.num_kv_heads * self.layer.head_size

    def __call__(
        self,
        positions: Tensor,
        hidden_states: Tensor,
        residual: Tensor | None,
        smooth_quant_scale: Tensor | None,
    ) -> Tensor:
        return self.sharing(positions, hidden_states, residual, smooth_quant_scale, None)[0]

    def sharing(
        self,
        positions: Tensor,
        hidden_states: Tensor,
        residual: Tensor | None,
        smooth_quant_scale: Tensor | None,
        kv_states: KvStates | None,
    ) -> tuple[Tensor, KvStates]:
        """Also takes and returns keys and values, as they are before the rotary."""
        layer, query = self.layer, self.input(hidden_states, smooth_quant_scale)
        if kv_states is None:
            query, key, value = self._split(query)
            kv_states = key, value
        attended = self.attend(layer, query, *kv_states, positions, self.rotary)
        return self.output(attended, None, residual), kv_states

    def _split(self, qkv: Tensor) -> Sequence[Tensor]:
        heads, size = self.layer.num_heads, self.layer.head_size
        if self.by_head:
            return qkv.view(-1, heads, 3, size).unbind(2)
        return qkv.split_with_sizes((heads * size, self.kv_width, self.kv_width), -1)
