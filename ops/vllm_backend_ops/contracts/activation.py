from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import functional

from vllm_backend_ops.contracts.quantize import quantize, quantized_like
from vllm_backend_ops.op import op

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


def _half_as_wide(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], x.shape[1] // 2)


@op(fake=_half_as_wide)
def gated_activation(x: Tensor, activation: str) -> Tensor:
    """activation(gate) * up, where `x` holds gate and up side by side.

    `activation` is silu, gelu or gelu_tanh.
    """
    if activation not in _ACTIVATIONS:
        raise ValueError(f"activation must be silu, gelu or gelu_tanh, not {activation}")
    gate, up = x.float().unflatten(-1, (2, -1)).unbind(-2)
    return (_ACTIVATIONS[activation](gate) * up).to(x.dtype)


@op(fake=lambda x, *_: quantized_like(_half_as_wide(x)))
def gated_activation_quant(
    x: Tensor, activation: str, smooth: Tensor | None = None, rotation: int = 1
) -> tuple[Tensor, Tensor]:
    """`gated_activation` and then `quantize`, in float32 between them."""
    return quantize.reference(gated_activation.reference(x.float(), activation), smooth, rotation)
