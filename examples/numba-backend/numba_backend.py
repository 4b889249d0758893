"""A vendor's backend in small: a norm and an int8 linear, written in Numba."""

from collections.abc import Callable, Mapping
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from vllm_backend_ops import Device, hookimpl


@numba.njit
def _normalize(x: Any, weight: Any, eps: float, out: Any) -> None:
    for token in range(len(x)):
        squares = 0.0
        for value in x[token]:
            squares += np.float64(value) ** 2
        out[token] = x[token] * weight / np.sqrt(squares / x.shape[1] + eps)


@numba.njit
def _multiply(x: Any, x_scales: Any, weight: Any, weight_scales: Any, out: Any) -> None:
    for token in range(len(x)):
        for output in range(len(weight)):
            total = 0
            for k in range(x.shape[1]):
                total += np.int32(x[token, k]) * np.int32(weight[output, k])
            out[token, output] = total * x_scales[token] * weight_scales[output]


def _array(tensor: Tensor) -> Any:
    return tensor.detach().contiguous().numpy()


def rms_norm(
    x: Tensor, weight: Tensor | None, eps: float, residual: Tensor | None = None
) -> Tensor:
    total = x.float()
    if residual is not None:
        total = total + residual
        residual.copy_(total)
    out = torch.empty(x.shape, dtype=torch.float32)
    scale = torch.ones(x.shape[1]) if weight is None else weight
    _normalize(_array(total), _array(scale.float()), eps, out.numpy())
    return out.to(x.dtype)


def int8_linear(
    x: Tensor,
    x_scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    out_dtype: torch.dtype = torch.float32,
) -> Tensor:
    out = torch.empty(len(x), len(weight), dtype=torch.float32)
    _multiply(_array(x), _array(x_scales), _array(weight), _array(weight_scales), out.numpy())
    for addend in (bias, residual):
        if addend is not None:
            out += addend
    return out.to(out_dtype)


@hookimpl
def backend_device() -> Device:
    return Device(f"Numba {numba.__version__}")


@hookimpl
def backend_ops() -> Mapping[str, Callable[..., Any]]:
    return {"rms_norm": rms_norm, "int8_linear": int8_linear}
