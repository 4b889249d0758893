"""NVFP4 as grouped rows: e2m1 weights, an e4m3 scale for each 16, and a float32 one for all."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from vllm_backend_ops.formats.grouped_rows import MOST_FINE_SPAN, UNIT, encode

GROUP = 16
LEVELS = [sign * level for sign in (1, -1) for level in (0, 1, 2, 3, 4, 6, 8, 12)]
"""Twice each e2m1 value, which is an integer."""


def encode_nvfp4(codes: Tensor, group_scales: Tensor, scale: Tensor) -> Tensor:
    """Encodes uint8 `codes` [outputs, inputs] with e4m3 `group_scales` [outputs, inputs / 16].

    Each block repeats the float32 `scale`, so that fused projections and experts may differ in it.
    """
    outputs, inputs = codes.shape
    span = _span(inputs)
    blocks = -(-inputs // span)
    fine = functional.pad(group_scales.view(torch.uint8), (0, -inputs % span // GROUP))
    scales = (scale / 2).repeat(outputs, blocks)
    return encode(codes, LEVELS, span, scales, fine_scales=fine.view(group_scales.dtype))


def row_bytes(inputs: int) -> int:
    """Returns what a row takes in memory."""
    return _row_bytes(inputs, _span(inputs))


def _span(inputs: int) -> int:
    return min(range(UNIT, MOST_FINE_SPAN + 1, UNIT), key=partial(_row_bytes, inputs))


def _row_bytes(inputs: int, span: int) -> int:
    return -(-inputs // span) * (torch.float32.itemsize + span // GROUP + span // 2)
