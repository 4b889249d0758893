"""Activation functions: plain or gated, and optionally fused with int8 quantization."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import functional

from vllm_backend_ops.contracts.quantize import quantize, quantized_like
from vllm_backend_ops.op import like_first, op

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * (1.702 * x).sigmoid(),
}


def _activate(x: Tensor, name: str) -> Tensor:
    if name not in _ACTIVATIONS:
        raise ValueError(
            f"activation must be {', '.join(_ACTIVATIONS)} or, if gated, clamped_swiglu, not {name}"
        )
    return _ACTIVATIONS[name](x)


@op(outputs=like_first)
def activation(x: Tensor, activation: str) -> Tensor:
    """Applies silu, gelu, gelu_tanh or quick_gelu, which is x * sigmoid(1.702 x)."""
    return _activate(x.float(), activation).to(x.dtype)


@op(outputs=quantized_like)
def activation_quant(
    x: Tensor, activation: str, smooth: Tensor | None = None, rotation: int = 1
) -> tuple[Tensor, Tensor]:
    """`activation` and then `quantize`, in float32 between them."""
    return quantize.reference(_activate(x.float(), activation), smooth, rotation)


def _half_as_wide(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], x.shape[-1] // 2)


@op(outputs=_half_as_wide)
def gated_activation(x: Tensor, activation: str) -> Tensor:
    """activation(gate) * up, where `x` holds gate and up side by side.

    It also takes clamped_swiglu: quick_gelu(min(gate, 7)) * (up, clamped to ±7, + 1).
    """
    gate, up = x.float().unflatten(-1, (2, -1)).unbind(-2)
    if activation == "clamped_swiglu":
        gate, up, activation = gate.clamp(max=7), up.clamp(-7, 7) + 1, "quick_gelu"
    return (_activate(gate, activation) * up).to(x.dtype)


@op(outputs=lambda x, *_: quantized_like(_half_as_wide(x)))
def gated_activation_quant(
    x: Tensor, activation: str, smooth: Tensor | None = None, rotation: int = 1
) -> tuple[Tensor, Tensor]:
    """`gated_activation` and then `quantize`, in float32 between them."""
    return quantize.reference(gated_activation.reference(x.float(), activation), smooth, rotation)
