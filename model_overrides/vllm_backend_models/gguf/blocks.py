"""Repacks ggml's blocks into the grouped format's rows. Each code and scale stays as it is."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants
from numpy import ndarray
from torch import Tensor

from vllm_backend_ops.formats.grouped_rows import encode

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class _Fields(NamedTuple):
    """The arguments of `encode`, with a row for each block."""

    codes: ndarray
    scales: Tensor
    offsets: Tensor | None = None
    fine_scales: ndarray | None = None
    fine_offsets: ndarray | None = None


class BlockType(NamedTuple):
    levels: Sequence[int]
    split: Callable[[ndarray], _Fields]

    @property
    def bits(self) -> int:
        return (len(self.levels) - 1).bit_length()


def repack(type_name: str, stored: ndarray) -> Tensor:
    """Converts ggml blocks to grouped rows. Both are uint8, with a row for each output."""
    kind, outputs = QUANTIZED_TYPES[type_name], len(stored)
    span, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[type_name]]
    fields = kind.split(stored.reshape(-1, block_bytes))._asdict()
    given = {
        name: torch.as_tensor(value).reshape(outputs, -1)
        for name, value in fields.items()
        if value is not None
    }
    if not all(each.isfinite().all() for each in given.values() if each.is_floating_point()):
        raise FloatingPointError("The scales are not finite.")
    return encode(levels=kind.levels, span=span, **given)


def _split_fields(blocks: ndarray, *sizes: int) -> list[ndarray]:
    """Splits each block into fields of these byte `sizes`, and a last one with the rest."""
    return np.split(blocks, np.cumsum(sizes), axis=1)


def _fp16(piece: ndarray) -> Tensor:
    return torch.from_numpy(piece.view(np.float16).copy())


def _unpack(piece: ndarray, bits: int, run: int) -> ndarray:
    """Unpacks `bits`-wide values. Each `run` bytes hold `run` values per bit field, low first."""
    packed = np.ascontiguousarray(piece)
    values = np.empty((packed.size // run, 8 // bits), f"V{run}")  # A run is copied as one item.
    for index in range(8 // bits):
        values[:, index] = (packed >> index * bits & 2**bits - 1).ravel().view(values.dtype)
    return values.view(np.uint8).reshape(len(piece), -1)


def _join_bits(low: ndarray, high: ndarray, low_bits: int) -> ndarray:
    return low | high * np.uint8(2**low_bits)


def _five_bits(high: ndarray, low: ndarray) -> ndarray:
    return _join_bits(_unpack(low, 4, 16), np.unpackbits(high, axis=1, bitorder="little"), 4)


def _six_bit_scales(low: ndarray, high: ndarray) -> ndarray:
    return _join_bits(low, high, 4).view(np.int8) - np.int8(32)


def _scales_and_minima(piece: ndarray) -> list[ndarray]:
    return [each.view(np.int8) for each in quants.Q4_K.get_scale_min(piece)]


def _q4_0(blocks: ndarray) -> _Fields:
    scale, codes = _split_fields(blocks, 2)
    return _Fields(_unpack(codes, 4, 16), _fp16(scale))


def _q4_1(blocks: ndarray) -> _Fields:
    scale, minimum, codes = _split_fields(blocks, 2, 2)
    return _Fields(_unpack(codes, 4, 16), _fp16(scale), -_fp16(minimum))


def _q5_0(blocks: ndarray) -> _Fields:
    scale, high, low = _split_fields(blocks, 2, 4)
    return _Fields(_five_bits(high, low), _fp16(scale))


def _q5_1(blocks: ndarray) -> _Fields:
    scale, minimum, high, low = _split_fields(blocks, 2, 2, 4)
    return _Fields(_five_bits(high, low), _fp16(scale), -_fp16(minimum))


def _q8_0(blocks: ndarray) -> _Fields:
    scale, signed = _split_fields(blocks, 2)
    return _Fields(signed ^ np.uint8(128), _fp16(scale))


def _q2_k(blocks: ndarray) -> _Fields:
    fine, codes, scale, offset = _split_fields(blocks, 16, 64, 2)
    factors = np.hsplit(_unpack(fine, 4, 16).view(np.int8), 2)
    return _Fields(_unpack(codes, 2, 32), _fp16(scale), _fp16(offset), *factors)


def _q3_k(blocks: ndarray) -> _Fields:
    high, low, fine_low, fine_high, scale = _split_fields(blocks, 32, 64, 8, 4)
    fine = _six_bit_scales(_unpack(fine_low, 4, 8), _unpack(fine_high, 2, 4))
    codes = _join_bits(_unpack(low, 2, 32), _unpack(high, 1, 32), 2)
    return _Fields(codes, _fp16(scale), fine_scales=fine)


def _q4_k(blocks: ndarray) -> _Fields:
    scale, offset, fine, codes = _split_fields(blocks, 2, 2, 12)
    return _Fields(_unpack(codes, 4, 32), _fp16(scale), _fp16(offset), *_scales_and_minima(fine))


def _q5_k(blocks: ndarray) -> _Fields:
    scale, offset, fine, high, low = _split_fields(blocks, 2, 2, 12, 32)
    codes = _join_bits(_unpack(low, 4, 32), _unpack(high, 1, 32), 4)
    return _Fields(codes, _fp16(scale), _fp16(offset), *_scales_and_minima(fine))


def _q6_k(blocks: ndarray) -> _Fields:
    low, high, fine, scale = _split_fields(blocks, 128, 64, 16)
    codes = _join_bits(_unpack(low, 4, 64), _unpack(high, 2, 32), 4)
    return _Fields(codes, _fp16(scale), fine_scales=fine.view(np.int8))


def _iq4_xs(blocks: ndarray) -> _Fields:
    scale, fine_high, fine_low, codes = _split_fields(blocks, 2, 2, 4)
    fine = _six_bit_scales(_unpack(fine_low, 4, 1), _unpack(fine_high, 2, 1))
    return _Fields(_unpack(codes, 4, 16), _fp16(scale), fine_scales=fine)


def _mxfp4(blocks: ndarray) -> _Fields:
    """Doubles the levels, to be integers, and halves the scales, which bfloat16 holds exactly."""
    exponent, codes = _split_fields(blocks, 1)
    halves = torch.from_numpy(np.ldexp(np.float32(1), exponent.astype(np.int32) - 128))
    return _Fields(_unpack(codes, 4, 16), halves.bfloat16())


QUANTIZED_TYPES = {
    "Q8_0": BlockType(range(-128, 128), _q8_0),
    "Q4_0": BlockType(range(-8, 8), _q4_0),
    "Q4_1": BlockType(range(16), _q4_1),
    "Q5_0": BlockType(range(-16, 16), _q5_0),
    "Q5_1": BlockType(range(32), _q5_1),
    "Q2_K": BlockType(range(4), _q2_k),
    "Q3_K": BlockType(range(-4, 4), _q3_k),
    "Q4_K": BlockType(range(16), _q4_k),
    "Q5_K": BlockType(range(32), _q5_k),
    "Q6_K": BlockType(range(-32, 32), _q6_k),
    "IQ4_NL": BlockType(quants.IQ4_NL.kvalues, _q4_0),
    "IQ4_XS": BlockType(quants.IQ4_NL.kvalues, _iq4_xs),
    "MXFP4": BlockType(quants.MXFP4.kvalues, _mxfp4),
}
