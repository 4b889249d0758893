"""Scaled addition, and the ops on each head."""

from torch import Tensor

from vllm_backend_ops.backends.triton import launching
from vllm_backend_ops.backends.triton.elementwise_kernels import heads_kernel, scaled_add_kernel
from vllm_backend_ops.backends.triton.launching import cdiv, next_power_of_2, require, row_stride

_BLOCK = 1024
_GATES = "none", "sigmoid", "silu", "gelu_tanh"


def scaled_add(
    x: Tensor, scale: float, other: Tensor | None = None, other_scale: float = 1.0
) -> Tensor:
    require("x", x, None, None)
    require("other", other, *x.shape)
    out = x.new_empty(x.shape)
    launching.launch(
        scaled_add_kernel, (len(x), cdiv(x.shape[1], _BLOCK)),
        x=x, x_stride=x.stride(0), scale=float(scale),
        other=other, other_stride=row_stride(other), other_scale=float(other_scale),
        out=out, width=x.shape[1], BLOCK=_BLOCK,
    )  # fmt: skip
    return out


def _each_head(
    x: Tensor,
    out: Tensor,
    other: Tensor | None = None,
    activation: str = "none",
    eps: float | None = None,
) -> Tensor:
    (tokens, heads, size), padded = x.shape, next_power_of_2(x.shape[2])
    together = min(next_power_of_2(heads), cdiv(_BLOCK, padded))
    strides = (0, 0, 0) if other is None else other.expand(x.shape).stride()
    launching.launch(
        heads_kernel, (tokens if size else 0, cdiv(heads, together)),
        x=x, x_stride=x.stride(0), x_head_stride=x.stride(1), eps=eps,
        other=other, other_stride=strides[0], other_head_stride=strides[1], STEP=strides[2],
        out=out, out_head_stride=out.stride(1), heads=heads, size=size,
        GATE=activation, HEADS=together, PADDED=padded,
    )  # fmt: skip
    return out


def gate(x: Tensor, gates: Tensor, activation: str) -> Tensor:
    require("x", x, None, None, None)
    require("gates", gates, *x.shape[:2], 1 if gates.shape[-1] == 1 else x.shape[2])
    if activation not in _GATES:
        raise ValueError(f"activation must be one of {', '.join(_GATES)}, not {activation}")
    return _each_head(x, x.new_empty(x.shape), gates, activation).flatten(1)


def head_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    require("x", x, None, None, None)
    require("weight", weight, *x.shape[1:])
    return _each_head(x, x.new_empty(x.shape), weight, eps=float(eps)).flatten(1)


def join_heads(first: Tensor, second: Tensor | None = None) -> Tensor:
    require("first", first, None, None, None)
    require("second", second, *first.shape[:2], None)
    parts = [first] if second is None else [first, second]
    sizes = [each.shape[2] for each in parts]
    out = first.new_empty(*first.shape[:2], sum(sizes))
    for part, place in zip(parts, out.split(sizes, dim=2), strict=True):
        _each_head(part, place)
    return out.flatten(1)
