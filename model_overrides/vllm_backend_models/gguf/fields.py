"""What a ggml block is split into, and the ways in which its types pack their bits."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor


class Fields(NamedTuple):
    """The arguments of the grouped format's `encode`, with a row for each block."""

    codes: ndarray
    scales: Tensor | None
    offsets: Tensor | None = None
    fine_scales: ndarray | None = None
    fine_offsets: ndarray | None = None
    high_bits: ndarray | None = None


class BlockType(NamedTuple):
    levels: Sequence[int]
    split: Callable[[ndarray], Fields]
    nibbles: tuple[float, float] = 0, 1
    """If the fine factors are uint8: what 0 stands for, and the step from each to the next."""

    @property
    def bits(self) -> int:
        return (len(self.levels) - 1).bit_length()


def split_fields(blocks: ndarray, *sizes: int) -> list[ndarray]:
    """Splits each block into fields of these byte `sizes`, and a last one with the rest."""
    return np.split(blocks, np.cumsum(sizes), axis=1)


def fp16(piece: ndarray) -> Tensor:
    return torch.from_numpy(piece.view(np.float16).copy())


def unpack(piece: ndarray, bits: int, run: int) -> ndarray:
    """Unpacks `bits`-wide values. Each `run` bytes hold `run` values per bit field, low first."""
    packed = np.ascontiguousarray(piece)
    values = np.empty((packed.size // run, 8 // bits), f"V{run}")  # A run is copied as one item.
    for index in range(8 // bits):
        values[:, index] = (packed >> index * bits & 2**bits - 1).ravel().view(values.dtype)
    return values.view(np.uint8).reshape(len(piece), -1)


def unpack_bits(piece: ndarray) -> ndarray:
    return np.unpackbits(piece, axis=1, bitorder="little")
