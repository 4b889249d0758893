"""The linears on float, int8 and 4-bit weights, and the block-diagonal one."""

import torch
from torch import Tensor

from vllm_backend_ops.backends.triton import launching
from vllm_backend_ops.backends.triton.launching import cdiv, require, row_stride
from vllm_backend_ops.backends.triton.linear_kernels import grouped_linear_kernel
from vllm_backend_ops.backends.triton.products import Matrix, multiply
from vllm_backend_ops.contracts.recurrent import require_blocks


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, residual: Tensor | None = None
) -> Tensor:
    return multiply(x, None, Matrix(weight, bias=bias), residual, x.dtype)


def pack_int8_weight(weight: Tensor) -> Tensor:
    """The tensor cores read whole rows, as they are stored."""
    return weight.clone(memory_format=torch.contiguous_format)


def int8_linear(
    x: Tensor,
    x_scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    out_dtype: torch.dtype = torch.float32,
) -> Tensor:
    return multiply(x, x_scales, Matrix(weight, weight_scales, bias=bias), residual, out_dtype)


def int4_linear(
    x: Tensor,
    x_scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    tables: Tensor,
    first_input: int = 0,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    out_dtype: torch.dtype = torch.float32,
) -> Tensor:
    matrix = Matrix(weight, weight_scales, tables, first_input, bias)
    return multiply(x, x_scales, matrix, residual, out_dtype)


def grouped_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    require("x", x, None, None)
    require("weight", weight, None, None, None)
    (blocks, inputs, outputs), tile = weight.shape, 64
    require_blocks(x, "the weight's", blocks, inputs)
    require("bias", bias, blocks, outputs)
    out = x.new_empty(len(x), blocks * outputs)
    launching.launch(
        grouped_linear_kernel, (cdiv(len(x), tile), cdiv(outputs, tile), blocks),
        x=x, x_stride=x.stride(0), bias=bias, bias_stride=row_stride(bias),
        weight=weight, block_stride=weight.stride(0), input_stride=weight.stride(1),
        out=out, tokens=len(x), outputs=outputs, INPUTS=inputs, TILE=tile,
        PRECISION=None if x.element_size() == weight.element_size() == 2 else "ieee",
    )  # fmt: skip
    return out
