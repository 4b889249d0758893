"""Per-head ops. They take [tokens, heads, size] tensors, whose heads need not be adjacent."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vllm_backend_ops.contracts.norm import rms_normalize
from vllm_backend_ops.op import op

_GATES: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


def flat_heads(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], x.shape[1:].numel())


@op(outputs=flat_heads)
def gate(x: Tensor, gates: Tensor, activation: str) -> Tensor:
    """x * activation(gates), as [tokens, heads * size]. A head may have one gate for all its size.

    `activation` is none, sigmoid, silu or gelu_tanh.
    """
    if activation not in _GATES:
        raise ValueError(f"activation must be one of {', '.join(_GATES)}, not {activation}")
    return (x.float() * _GATES[activation](gates.float())).flatten(1).to(x.dtype)


@op(outputs=flat_heads)
def head_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """An RMSNorm of each head, as [tokens, heads * size]. `weight` is [heads, size]."""
    return rms_normalize(x.float(), weight, eps).flatten(1).to(x.dtype)


def _joined_output(first: Tensor, second: Tensor | None) -> Tensor:
    size = first.shape[-1] + (0 if second is None else second.shape[-1])
    return first.new_empty(first.shape[0], first.shape[1:-1].numel() * size)


@op(outputs=_joined_output)
def join_heads(first: Tensor, second: Tensor | None = None) -> Tensor:
    """Concatenates each head of `first` with that of `second`, as [tokens, heads * both sizes]."""
    parts = [first] if second is None else [first, second.to(first.dtype)]
    return torch.cat(parts, dim=2).flatten(1)
