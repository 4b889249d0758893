"""Repacks ggml's blocks into the grouped format's rows. Each code and scale stays as it is."""

from functools import cache

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, quants
from numpy import ndarray
from torch import Tensor

from vllm_backend_models.gguf.codebooks import CODEBOOK_TYPES
from vllm_backend_models.gguf.fields import (
    BlockType,
    Fields,
    fp16,
    split_fields,
    unpack,
    unpack_bits,
)
from vllm_backend_ops.formats import nvfp4
from vllm_backend_ops.formats.grouped_rows import HEADER_BYTES, encode, encode_floats

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
STORED_TYPES = {int(kind): (kind.name, *sizes) for kind, sizes in GGML_QUANT_SIZES.items()}
"""Each type's name, and the weights and the bytes of its block, by its number in a file."""
STORED_TYPES[42] = "Q2_0", 64, 18  # The gguf package lacks it.
_BLOCK_SIZES = {name: sizes for name, *sizes in STORED_TYPES.values()}


def repack(type_name: str, stored: ndarray, scale: float = 1) -> Tensor:
    """Converts ggml blocks to grouped rows. Both are uint8, with a row for each output.

    `scale` is that of a whole tensor, which only NVFP4 has.
    """
    kind, outputs = QUANTIZED_TYPES[type_name], len(stored)
    span, block_bytes = _BLOCK_SIZES[type_name]
    fields = kind.split(stored.reshape(-1, block_bytes))._asdict()
    given = {
        name: torch.as_tensor(value).reshape(outputs, -1)
        for name, value in fields.items()
        if value is not None
    }
    if type_name == "NVFP4":
        fine = given["fine_scales"].view(torch.float8_e4m3fn)
        return nvfp4.encode_nvfp4(given["codes"], fine, torch.tensor(scale, dtype=torch.float32))
    if not all(each.isfinite().all() for each in given.values() if each.is_floating_point()):
        raise FloatingPointError("The scales are not finite.")
    return encode(levels=kind.levels, span=span, nibbles=kind.nibbles, **given)


@cache
def repacked_bytes(type_name: str, inputs: int) -> int:
    """Returns what a row takes in memory. A codebook's vectors are written out, so they grow."""
    if dtype := FLOAT_TYPES.get(type_name):
        row = encode_floats(torch.zeros(1, inputs, dtype=dtype, device="cpu"))
    else:
        span, block_bytes = _BLOCK_SIZES[type_name]
        row = repack(type_name, np.zeros((1, inputs // span * block_bytes), np.uint8))
    return row.shape[1] - HEADER_BYTES


def _join_bits(low: ndarray, high: ndarray, low_bits: int) -> ndarray:
    return low | high * np.uint8(2**low_bits)


def _five_bits(high: ndarray, low: ndarray) -> ndarray:
    return _join_bits(unpack(low, 4, 16), unpack_bits(high), 4)


def _six_bit_scales(low: ndarray, high: ndarray) -> ndarray:
    return _join_bits(low, high, 4).view(np.int8) - np.int8(32)


def _scales_and_minima(piece: ndarray) -> list[ndarray]:
    return [each.view(np.int8) for each in quants.Q4_K.get_scale_min(piece)]


def _q4_0(blocks: ndarray) -> Fields:
    scale, codes = split_fields(blocks, 2)
    return Fields(unpack(codes, 4, 16), fp16(scale))


def _q4_1(blocks: ndarray) -> Fields:
    scale, minimum, codes = split_fields(blocks, 2, 2)
    return Fields(unpack(codes, 4, 16), fp16(scale), -fp16(minimum))


def _q5_0(blocks: ndarray) -> Fields:
    scale, high, low = split_fields(blocks, 2, 4)
    return Fields(_five_bits(high, low), fp16(scale))


def _q5_1(blocks: ndarray) -> Fields:
    scale, minimum, high, low = split_fields(blocks, 2, 2, 4)
    return Fields(_five_bits(high, low), fp16(scale), -fp16(minimum))


def _q8_0(blocks: ndarray) -> Fields:
    scale, signed = split_fields(blocks, 2)
    return Fields(signed ^ np.uint8(128), fp16(scale))


def _q2_k(blocks: ndarray) -> Fields:
    fine, codes, scale, offset = split_fields(blocks, 16, 64, 2)
    factors = np.hsplit(unpack(fine, 4, 16), 2)
    return Fields(unpack(codes, 2, 32), fp16(scale), fp16(offset), *factors)


def _q3_k(blocks: ndarray) -> Fields:
    high, low, fine_low, fine_high, scale = split_fields(blocks, 32, 64, 8, 4)
    fine = _six_bit_scales(unpack(fine_low, 4, 8), unpack(fine_high, 2, 4))
    codes = _join_bits(unpack(low, 2, 32), unpack(high, 1, 32), 2)
    return Fields(codes, fp16(scale), fine_scales=fine)


def _q4_k(blocks: ndarray) -> Fields:
    scale, offset, fine, codes = split_fields(blocks, 2, 2, 12)
    return Fields(unpack(codes, 4, 32), fp16(scale), fp16(offset), *_scales_and_minima(fine))


def _q5_k(blocks: ndarray) -> Fields:
    scale, offset, fine, high, low = split_fields(blocks, 2, 2, 12, 32)
    codes = _join_bits(unpack(low, 4, 32), unpack(high, 1, 32), 4)
    return Fields(codes, fp16(scale), fp16(offset), *_scales_and_minima(fine))


def _q6_k(blocks: ndarray) -> Fields:
    low, high, fine, scale = split_fields(blocks, 128, 64, 16)
    codes = _join_bits(unpack(low, 4, 64), unpack(high, 2, 32), 4)
    return Fields(codes, fp16(scale), fine_scales=fine.view(np.int8))


def _iq4_xs(blocks: ndarray) -> Fields:
    scale, fine_high, fine_low, codes = split_fields(blocks, 2, 2, 4)
    fine = _six_bit_scales(unpack(fine_low, 4, 1), unpack(fine_high, 2, 1))
    return Fields(unpack(codes, 4, 16), fp16(scale), fine_scales=fine)


def _mxfp4(blocks: ndarray) -> Fields:
    """Doubles the levels, to be integers, and halves the scales, which bfloat16 holds exactly."""
    exponent, codes = split_fields(blocks, 1)
    halves = torch.from_numpy(np.ldexp(np.float32(1), exponent.astype(np.int32) - 128))
    return Fields(unpack(codes, 4, 16), halves.bfloat16())


def _nvfp4(blocks: ndarray) -> Fields:
    """ggml ignores the sign of an e4m3 scale, and reads the positive NaN as zero."""
    fine, codes = split_fields(blocks, 4)
    return Fields(unpack(codes, 4, 8), None, fine_scales=np.where(fine == 0x7F, 0, fine & 0x7F))


def _q1_0(blocks: ndarray) -> Fields:
    scale, signs = split_fields(blocks, 2)
    return Fields(unpack_bits(signs), fp16(scale))


def _q2_0(blocks: ndarray) -> Fields:
    scale, codes = split_fields(blocks, 2)
    return Fields(unpack(codes, 2, 1), fp16(scale))


def _ternary_digits(piece: ndarray, count: int) -> ndarray:
    """Reads each byte as a fraction of 256 in base 3. All the first digits come first."""
    digits = []
    for _ in range(count):
        digit, piece = np.divmod(3 * piece.astype(np.uint16), 256)
        digits.append(digit.astype(np.uint8))
    return np.hstack(digits)


def _tq1_0(blocks: ndarray) -> Fields:
    *runs, scale = split_fields(blocks, 32, 16, 4)
    return Fields(np.hstack([*map(_ternary_digits, runs, (5, 5, 4))]), fp16(scale))


def _tq2_0(blocks: ndarray) -> Fields:
    codes, scale = split_fields(blocks, 64)
    return Fields(unpack(codes, 2, 32), fp16(scale))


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
    "NVFP4": BlockType(nvfp4.LEVELS, _nvfp4),
    "Q1_0": BlockType((-1, 1), _q1_0),
    "Q2_0": BlockType(range(-1, 3), _q2_0),
    "TQ1_0": BlockType(range(-1, 3), _tq1_0),
    "TQ2_0": BlockType(range(-1, 3), _tq2_0),
    **CODEBOOK_TYPES,
}
