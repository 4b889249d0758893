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
    qkv: Linear
    """Only the queries' projection, in a layer that is given its keys and values."""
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
        layer, query = self.layer, self.qkv(hidden_states, smooth_quant_scale)
        if kv_states is None:
            widths = layer.num_heads * layer.head_size, self.kv_width, self.kv_width
            query, key, value = query.split_with_sizes(widths, -1)
            kv_states = key, value
        attended = layer.impl.forward_with_rotary(layer, query, *kv_states, positions, self.rotary)
        return self.output(attended, None, residual), kv_states
