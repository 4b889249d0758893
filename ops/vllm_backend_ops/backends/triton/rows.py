"""Norms, activations and quantization."""

from typing import Any

import torch
from torch import Tensor

from vllm_backend_ops.backends.triton import launching
from vllm_backend_ops.backends.triton.launching import next_power_of_2, require, row_stride
from vllm_backend_ops.backends.triton.row_kernels import activation_kernel, norm_kernel

_WIDEST = 1 << 16
_ACTIVATIONS = "silu", "gelu", "gelu_tanh", "quick_gelu"

Quantizing = tuple[Tensor | None, int]
"""The smoothing and the rotation."""


def rotation_stages(width: int, rotation: int) -> int:
    if rotation < 1 or rotation.bit_count() > 1 or width % rotation:
        raise ValueError(
            f"rotation must be a power of two that divides the width {width}, not {rotation}"
        )
    return rotation.bit_length() - 1


def _run(
    kernel: Any, x: Tensor, shape: tuple[int, int], quantizing: Quantizing | None, **rest: Any
) -> Any:
    (tokens, width), (smooth, rotation) = shape, quantizing or (None, 1)
    if not 0 < width <= _WIDEST:
        raise ValueError(f"a row must have from 1 to {_WIDEST} columns, not {width}")
    out = x.new_empty(tokens, width, dtype=torch.int8 if quantizing else x.dtype)
    scales = x.new_empty(tokens, dtype=torch.float32) if quantizing else None
    block = next_power_of_2(width)
    row = {"x": x, "x_stride": x.stride(0), "out": out, "scales": scales, "smooth": smooth}
    tile = {"STAGES": rotation_stages(width, rotation), "BLOCK": block}
    warps = min(max(block // 1024, 1), 32)
    launching.launch(kernel, (tokens,), **row, width=width, **tile, num_warps=warps, **rest)
    return (out, scales) if quantizing else out


def _norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    residual: Tensor | None,
    centred: bool,
    quantizing: Quantizing | None = None,
) -> Any:
    require("x", x, None, None)
    require("residual", residual, *x.shape)
    require("weight", weight, x.shape[1])
    require("bias", bias, x.shape[1])
    require("smooth", quantizing[0] if quantizing else None, x.shape[1])
    summed = {"residual": residual, "residual_stride": row_stride(residual)}
    norm = {"weight": weight, "bias": bias, "eps": eps, "CENTRED": centred}
    return _run(norm_kernel, x, (len(x), x.shape[1]), quantizing, **norm, **summed)


def activate_rows(
    x: Tensor,
    name: str | None,
    gated: bool,
    quantizing: Quantizing | None = None,
    expert_ids: Tensor | None = None,
) -> Any:
    """Applies any activation, and then any quantization.

    With `expert_ids`, there is a row for each id, and the smoothing is stacked by expert. `x` then
    has a row for each id, or one for each token.
    """
    require("x", x, None, None)
    if name not in (None, *_ACTIVATIONS) and not (gated and name == "clamped_swiglu"):
        raise ValueError(
            f"activation must be {', '.join(_ACTIVATIONS)} or, if gated, clamped_swiglu, not {name}"
        )
    if gated and x.shape[1] % 2:
        raise ValueError("x holds gate and up side by side, so its width must be even")
    width, smooth = x.shape[1] // (1 + gated), quantizing[0] if quantizing else None
    rows, stacked = (len(x), ()) if expert_ids is None else (expert_ids.numel(), (None,))
    require("smooth", smooth, *stacked, width)
    return _run(
        activation_kernel, x, (rows, width), quantizing, NAME=name or "none", GATED=gated,
        expert_ids=expert_ids, smooth_stride=row_stride(smooth), REPEATS=rows // max(len(x), 1),
    )  # fmt: skip


def quantize(x: Tensor, smooth: Tensor | None = None, rotation: int = 1) -> tuple[Tensor, Tensor]:
    return activate_rows(x, None, False, (smooth, rotation))


def rms_norm(
    x: Tensor, weight: Tensor | None, eps: float, residual: Tensor | None = None
) -> Tensor:
    return _norm(x, weight, None, eps, residual, False)


def rms_norm_quant(
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    residual: Tensor | None = None,
    smooth: Tensor | None = None,
    rotation: int = 1,
) -> tuple[Tensor, Tensor]:
    return _norm(x, weight, None, eps, residual, False, (smooth, rotation))


def layer_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    residual: Tensor | None = None,
) -> Tensor:
    return _norm(x, weight, bias, eps, residual, True)


def layer_norm_quant(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    residual: Tensor | None = None,
    smooth: Tensor | None = None,
    rotation: int = 1,
) -> tuple[Tensor, Tensor]:
    return _norm(x, weight, bias, eps, residual, True, (smooth, rotation))


def activation(x: Tensor, activation: str) -> Tensor:
    return activate_rows(x, activation, False)


def activation_quant(
    x: Tensor, activation: str, smooth: Tensor | None = None, rotation: int = 1
) -> tuple[Tensor, Tensor]:
    return activate_rows(x, activation, False, (smooth, rotation))


def gated_activation(x: Tensor, activation: str) -> Tensor:
    return activate_rows(x, activation, True)


def gated_activation_quant(
    x: Tensor, activation: str, smooth: Tensor | None = None, rotation: int = 1
) -> tuple[Tensor, Tensor]:
    return activate_rows(x, activation, True, (smooth, rotation))
