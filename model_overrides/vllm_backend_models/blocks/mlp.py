from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from vllm_backend_models.blocks.linear import Linear
from vllm_backend_models.family import NotExpressibleError
from vllm_backend_ops import PerToken, compute_in_loop, ops

# From transformers' names to the op's.
_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def activation_name(configured: str) -> str:
    if configured not in _ACTIVATIONS:
        raise NotExpressibleError(f"there is no fused op for the activation {configured!r}")
    return _ACTIVATIONS[configured]


@dataclass(frozen=True, slots=True)
class GatedMlp:
    gate_up: Linear
    down: Linear
    activation: str
    chunk_tokens: int

    def unsummed(self) -> Self:
        return replace(self, down=self.down.unsummed())

    def __call__(
        self, x: Tensor, residual: Tensor | None, smooth_quant_scale: Tensor | None = None
    ) -> Tensor:
        return compute_in_loop(
            self._chunk,
            x,
            self.chunk_tokens,
            scales=PerToken(smooth_quant_scale),
            residual=PerToken(residual),
        )

    def _chunk(self, x: Tensor, scales: Tensor | None, residual: Tensor | None) -> Tensor:
        gate_up = self.gate_up(x, scales)
        if (down := self.down.int8) is None:
            return self.down(ops.gated_activation(gate_up, self.activation), None, residual)
        quantized = ops.gated_activation_quant(gate_up, self.activation, down.smooth, down.rotation)
        return self.down(*quantized, residual)
