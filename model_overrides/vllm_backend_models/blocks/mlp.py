"""The dense feed-forward block."""

from dataclasses import dataclass

from torch import Tensor, nn

from vllm_backend_models.blocks.linear import Linear, column_linear, row_linear
from vllm_backend_models.roles import Binder, NotExpressibleError, child
from vllm_backend_ops import PerToken, compute_in_loop, ops
from vllm_backend_ops.formats.weight import Int8Input

# From transformers' names to the ops'.
_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "clamped_swiglu": "clamped_swiglu",
}


@dataclass(frozen=True)
class Mlp:
    activation: str
    """The activation's name in transformers."""
    path: str = "mlp"
    up: str = "gate_up_proj"
    down: str = "down_proj"
    gated: bool = True
    """Whether `up` gives the gates, followed by the values that they multiply."""

    def __post_init__(self) -> None:
        if (name := self.activation) not in _ACTIVATIONS:
            raise NotExpressibleError(f"there is no fused op for the activation {name!r}")

    @property
    def op_activation(self) -> str:
        return _ACTIVATIONS[self.activation]

    def bind(self, binder: Binder, layer: nn.Module, summed: bool = True) -> "FusedMlp":
        block = child(layer, self.path)
        return FusedMlp(
            column_linear(binder.claim(block, self.up)),
            row_linear(binder.claim(block, self.down), summed),
            self.op_activation,
            self.gated,
            binder.mlp_chunk_tokens,
        )


@dataclass(frozen=True, slots=True)
class FusedMlp:
    up: Linear
    down: Linear
    activation: str
    gated: bool
    chunk_tokens: int

    @property
    def int8_input(self) -> Int8Input | None:
        return self.up.weight.int8_input

    def __call__(
        self, x: Tensor, residual: Tensor | None, smooth_quant_scale: Tensor | None = None
    ) -> Tensor:
        scales, per_token = PerToken(smooth_quant_scale), PerToken(residual)
        return compute_in_loop(self._chunk, x, self.chunk_tokens, scales=scales, residual=per_token)

    def _chunk(self, x: Tensor, scales: Tensor | None, residual: Tensor | None) -> Tensor:
        up = self.up(x, scales)
        if (int8_input := self.down.weight.int8_input) is None:
            activate = ops.gated_activation if self.gated else ops.activation
            return self.down(activate(up, self.activation), None, residual)
        fused = ops.gated_activation_quant if self.gated else ops.activation_quant
        return self.down(*fused(up, self.activation, *int8_input), residual)
