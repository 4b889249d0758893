"""Looks tokens up in float, int8 and 4-bit tables."""

import torch
from torch import Tensor

from vllm_backend_ops.backends.triton import launching
from vllm_backend_ops.backends.triton.embedding_kernels import embedding_kernel
from vllm_backend_ops.backends.triton.launching import cdiv, require
from vllm_backend_ops.backends.triton.products import Matrix
from vllm_backend_ops.backends.triton.rows import rotation_stages

_BLOCK = 1024


def _look_up(
    token_ids: Tensor, table: Matrix, smooth: Tensor | None, rotation: int, dtype: torch.dtype
) -> Tensor:
    require("token_ids", token_ids, None)
    require("smooth", smooth, None)
    width = table.values.shape[-1] if smooth is None else len(smooth)
    table.check(width)
    block = max(_BLOCK, rotation)
    out = token_ids.new_empty(len(token_ids), width, dtype=dtype)
    launching.launch(
        embedding_kernel, (len(token_ids), cdiv(width, block)),
        token_ids=token_ids, weight=table.values, weight_stride=table.values.stride(0),
        scales=table.scales, tables=table.tables, smooth=smooth, out=out,
        vocabulary=table.outputs, width=width, STAGES=rotation_stages(width, rotation), BLOCK=block,
    )  # fmt: skip
    return out


def embedding(token_ids: Tensor, weight: Tensor) -> Tensor:
    return _look_up(token_ids, Matrix(weight), None, 1, torch.float32)


def int8_embedding(
    token_ids: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    smooth: Tensor,
    rotation: int = 1,
    out_dtype: torch.dtype = torch.float32,
) -> Tensor:
    return _look_up(token_ids, Matrix(weight, weight_scales), smooth, rotation, out_dtype)


def int4_embedding(
    token_ids: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    tables: Tensor,
    smooth: Tensor,
    rotation: int = 1,
    out_dtype: torch.dtype = torch.float32,
) -> Tensor:
    return _look_up(token_ids, Matrix(weight, weight_scales, tables), smooth, rotation, out_dtype)
