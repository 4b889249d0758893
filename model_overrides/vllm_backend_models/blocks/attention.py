from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from torch import Tensor, nn
from vllm.model_executor.layers.attention import Attention

from vllm_backend_models.blocks.linear import Linear
from vllm_backend_models.blocks.rotary import Rotary
from vllm_backend_models.family import NotExpressibleError
from vllm_backend_models.kv_sharing import KvStates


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
    if not (isinstance(module, Attention) and isinstance(module.impl, RotaryAttentionImpl)):
        raise NotExpressibleError(f"{module} is not served by the plugin's attention backend")
    return module


@dataclass(frozen=True, slots=True)
class SelfAttention:
    input: Linear
    """Gives queries, keys and values; or only queries, in a layer that is given the others."""
    by_head: bool
    """Its outputs are [heads, 3, head size]."""
    rotary: Rotary
    layer: Attention
    output: Linear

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
        attended = layer.impl.forward_with_rotary(layer, query, *kv_states, positions, self.rotary)
        return self.output(attended, None, residual), kv_states

    def _split(self, qkv: Tensor) -> Sequence[Tensor]:
        heads, size = self.layer.num_heads, self.layer.head_size
        if self.by_head:
            return qkv.view(-1, heads, 3, size).unbind(2)
        return qkv.split_with_sizes((heads * size, self.kv_width, self.kv_width), -1)
