from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from torch import Tensor, nn
from vllm.model_executor.layers.attention import Attention

from vllm_backend_models.blocks.linear import Linear
from vllm_backend_models.blocks.rotary import Rotary
from vllm_backend_models.family import NotExpressibleError


@runtime_checkable
class RotaryAttentionImpl(Protocol):
    """A vLLM attention implementation that applies the rotary as it writes the cache."""

    def forward_with_rotary(
        self,
        layer: Attention,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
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
    rotary: Rotary
    layer: Attention
    output: Linear

    def __call__(
        self,
        positions: Tensor,
        hidden_states: Tensor,
        residual: Tensor | None,
        smooth_quant_scale: Tensor | None,
    ) -> Tensor:
        layer = self.layer
        query_width = layer.num_heads * layer.head_size
        kv_width = layer.num_kv_heads * layer.head_size
        qkv = self.qkv(hidden_states, smooth_quant_scale)
        query, key, value = qkv.split_with_sizes((query_width, kv_width, kv_width), -1)
        attended = layer.impl.forward_with_rotary(layer, query, key, value, positions, self.rotary)
        return self.output(attended, None, residual)
