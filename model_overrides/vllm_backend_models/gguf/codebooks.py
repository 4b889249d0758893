"""Splits the blocks of ggml's IQ1, IQ2 and IQ3 types, whose weights come from codebooks.

An index names a vector of 4 or 8 values, and signs are stored apart. The vectors hold only a few
different values, so with its sign each weight is one of at most 16 levels. Each 16 or 32 weights
have an odd factor, whose nibble becomes their fine scale.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from gguf import quants
from numpy import ndarray

from vllm_backend_models.gguf.fields import (
    BlockType,
    Fields,
    fp16,
    split_fields,
    unpack,
    unpack_bits,
)


@cache
def _codebook(kind: Any) -> ndarray:
    """Returns a type's vectors, with each value as its index in the type's `grid_map`."""
    kind.init_grid()
    return np.searchsorted(kind.grid_map, kind.grid.reshape(kind.grid_shape)).astype(np.uint8)


def _look_up(kind: Any, indices: ndarray) -> ndarray:
    return _codebook(kind).take(indices, axis=0).reshape(len(indices), -1)


def _signed(levels: Sequence[int]) -> list[int]:
    """Puts each level before its negative, so that a code's lowest bit is its sign."""
    return [sign * level for level in levels for sign in (1, -1)]


def _bit_fields(words: ndarray, width: int, count: int) -> ndarray:
    """Cuts `count` values from each word, the lowest first."""
    shifts = width * np.arange(count, dtype=words.dtype)
    return (words[:, :, None] >> shifts & 2**width - 1).reshape(len(words), -1)


def _with_eighth_sign(sevens: ndarray) -> ndarray:
    """Completes each seven signs to a byte, in which an even number are negative."""
    return np.array([x | x.bit_count() % 2 << 7 for x in range(128)], np.uint8).take(sevens)


def _with_high_bits(low: ndarray, high: ndarray) -> ndarray:
    return low | high.astype(np.uint16) << 8


def _with_signs(codes: ndarray, signs: ndarray, scale: ndarray, fine: ndarray) -> Fields:
    return Fields(2 * codes + unpack_bits(signs), fp16(scale), fine_scales=fine.astype(np.uint8))


def _iq3_s(blocks: ndarray) -> Fields:
    scale, low, high, signs, fine = split_fields(blocks, 2, 64, 8, 32)
    codes = _look_up(quants.IQ3_S, _with_high_bits(low, unpack_bits(high)))
    return _with_signs(codes, signs, scale, unpack(fine, 4, 1))


def _iq3_xxs(blocks: ndarray) -> Fields:
    scale, indices, rest = split_fields(blocks, 2, 64)
    words = rest.view(np.uint32)
    signs = _with_eighth_sign(_bit_fields(words, 7, 4))
    return _with_signs(_look_up(quants.IQ3_XXS, indices), signs, scale, words >> 28)


def _iq2_s(blocks: ndarray) -> Fields:
    scale, low, signs, high, fine = split_fields(blocks, 2, 32, 32, 8)
    codes = _look_up(quants.IQ2_S, _with_high_bits(low, unpack(high, 2, 1)))
    return _with_signs(codes, signs, scale, unpack(fine, 4, 1))


def _iq2_xs(blocks: ndarray) -> Fields:
    scale, vectors, fine = split_fields(blocks, 2, 64)
    signs, indices = np.divmod(vectors.view(np.uint16), 512)
    codes = _look_up(quants.IQ2_XS, indices)
    return _with_signs(codes, _with_eighth_sign(signs), scale, unpack(fine, 4, 1))


def _iq2_xxs(blocks: ndarray) -> Fields:
    scale, rest = split_fields(blocks, 2)
    indices, words = rest.view(np.uint32)[:, 0::2], rest.view(np.uint32)[:, 1::2]
    codes = _look_up(quants.IQ2_XXS, _bit_fields(indices, 8, 4))
    return _with_signs(codes, _with_eighth_sign(_bit_fields(words, 7, 4)), scale, words >> 28)


# An IQ1 weight is -1, 0 or 1, shifted up or down by an eighth. These are its levels, in eighths.
_SHIFTED_UP, _SHIFTED_DOWN = (-7, 1, 9), (-9, -1, 7)


def _iq1_s(blocks: ndarray) -> Fields:
    """Each 32 weights share a shift. One down is one up with the values and scale negated."""
    scale, low, rest = split_fields(blocks, 2, 32)
    words = rest.view(np.uint16)
    codes = _look_up(quants.IQ1_S, _with_high_bits(low, _bit_fields(words, 3, 4)))
    is_down, size = words >= 1 << 15, (words >> 12 & 7).astype(np.uint8)
    codes = np.where(is_down.repeat(32, axis=1), 2 - codes, codes)
    return Fields(codes, fp16(scale), fine_scales=np.where(is_down, 7 - size, 8 + size))


def _iq1_m(blocks: ndarray) -> Fields:
    """Each 8 weights have a shift of their own, which becomes the high bit of their codes."""
    low, high, rest = split_fields(blocks, 32, 16)
    words, (is_down, high) = rest.view(np.uint16), np.divmod(unpack(high, 4, 1), 8)
    codes = _look_up(quants.IQ1_M, _with_high_bits(low, high))
    # The scale's four nibbles lie at the tops of the words.
    nibbles = (words >> 12).astype(np.uint8)
    scale, fine = nibbles[:, 0::2] | nibbles[:, 1::2] << 4, _bit_fields(words, 3, 4)
    return Fields(codes, fp16(scale), fine_scales=fine.astype(np.uint8), high_bits=is_down)


def _odd_multiples(unit: float, first: int = 1) -> tuple[float, float]:
    return first * unit, 2 * unit


CODEBOOK_TYPES = {
    "IQ3_S": BlockType(_signed(quants.IQ3_S.grid_map), _iq3_s, _odd_multiples(1)),
    "IQ3_XXS": BlockType(_signed(quants.IQ3_XXS.grid_map), _iq3_xxs, _odd_multiples(1 / 4)),
    "IQ2_S": BlockType(_signed(quants.IQ2_S.grid_map), _iq2_s, _odd_multiples(1 / 8)),
    "IQ2_XS": BlockType(_signed(quants.IQ2_XS.grid_map), _iq2_xs, _odd_multiples(1 / 8)),
    "IQ2_XXS": BlockType(_signed(quants.IQ2_XXS.grid_map), _iq2_xxs, _odd_multiples(1 / 8)),
    "IQ1_S": BlockType(_SHIFTED_UP, _iq1_s, _odd_multiples(1 / 8, first=-15)),
    "IQ1_M": BlockType((*_SHIFTED_UP, 0, *_SHIFTED_DOWN), _iq1_m, _odd_multiples(1 / 8)),
}
