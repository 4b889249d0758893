"""The int8 linear, on weights as they are stored, and the block-diagonal one."""

import torch
from torch import Tensor
from triton import cdiv

from vllm_backend_ops.backends.triton import launching
from vllm_backend_ops.backends.triton.launching import require, row_stride
from vllm_backend_ops.backends.triton.linear_kernels import (
    grouped_linear_kernel,
    int8_linear_kernel,
)
from vllm_backend_ops.contracts.recurrent import require_blocks

__all__ = ["grouped_linear", "int8_linear"]

_MOST_INPUTS = (1 << 17) - 1
# Few tokens need many programs to read the weights. Neither tile has been tuned on a GPU.
_FEW_TOKENS = {"ROWS": 16, "COLS": 64, "DEPTH": 256, "num_warps": 4, "num_stages": 4}
_MANY_TOKENS = {"ROWS": 128, "COLS": 256, "DEPTH": 128, "num_warps": 8, "num_stages": 3}


def int8_linear(
    x: Tensor,
    x_scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    out_dtype: torch.dtype = torch.float32,
) -> Tensor:
    require("x", x, None, None)
    (tokens, inputs), outputs = x.shape, len(weight_scales)
    require("weight", weight, outputs, inputs)
    require("x_scales", x_scales, tokens)
    require("weight_scales", weight_scales, outputs)
    require("bias", bias, outputs)
    require("residual", residual, tokens, outputs)
    if {x.dtype, weight.dtype} != {torch.int8} or inputs > _MOST_INPUTS:
        raise ValueError(f"x and weight must have dtype int8, and be at most {_MOST_INPUTS} wide")
    out = x.new_empty(tokens, outputs, dtype=out_dtype)
    tile = _FEW_TOKENS if tokens <= 32 else _MANY_TOKENS
    launching.launch(
        int8_linear_kernel, (cdiv(tokens, tile["ROWS"]) * cdiv(outputs, tile["COLS"]),),
        x=x, x_stride=x.stride(0), x_scales=x_scales,
        weight=weight, weight_stride=weight.stride(0), weight_scales=weight_scales,
        bias=bias, residual=residual, residual_stride=row_stride(residual),
        out=out, tokens=tokens, outputs=outputs, INPUTS=inputs, **tile,
    )  # fmt: skip
    return out


def grouped_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    require("x", x, None, None)
    require("weight", weight, None, None, None)
    (blocks, inputs, outputs), tile = weight.shape, 32
    require_blocks(x, "the weight's", blocks, inputs)
    require("bias", bias, blocks, outputs)
    out = x.new_empty(len(x), blocks * outputs)
    launching.launch(
        grouped_linear_kernel, (cdiv(len(x), tile), cdiv(outputs, tile), blocks),
        x=x, x_stride=x.stride(0), bias=bias, bias_stride=row_stride(bias),
        weight=weight, block_stride=weight.stride(0), input_stride=weight.stride(1),
        out=out, tokens=len(x), outputs=outputs, INPUTS=inputs, TILE=tile,
    )  # fmt: skip
    return out
