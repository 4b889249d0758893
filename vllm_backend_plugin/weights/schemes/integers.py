"""Integer weights with a scale for each group of inputs, repacked for `GroupedWeight`."""

from abc import abstractmethod
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from vllm_backend_errors import RefusalError
from vllm_backend_ops.formats.grouped import GroupedWeight
from vllm_backend_ops.formats.grouped_rows import SCALE_TYPES, UNIT, encode
from vllm_backend_plugin.weights.schemes.config import UnsupportedSchemeError
from vllm_backend_plugin.weights.schemes.parameters import Scheme, require_finite
from vllm_backend_plugin.weights.schemes.storage import NamedTensors, Storage

PIECE = 256
"""How many outputs are unpacked at a time, which takes little memory and stays in the cache."""
_LARGEST_SPAN = 256


class Integers(NamedTuple):
    """A linear's integers: weight = scale * (code - zero). No `zeros` means the middle code."""

    outputs: int
    inputs: int
    codes: Iterable[Tensor]
    """The uint8 codes, in pieces of [PIECE, inputs]. The last may have fewer rows."""
    scales: Tensor
    """The scales, which are [outputs, groups] as the uint8 zeros are."""
    zeros: Tensor | None = None


@dataclass(frozen=True)
class IntegerStorage(Storage):
    group_index: ClassVar[str] = "g_idx"
    """The part that names each input's group."""
    widths: ClassVar[Collection[int]] = 4, 8

    bits: int
    group_size: int | None
    """How many inputs share a scale. None means a whole row."""
    reordered: bool = False
    """Whether a group's inputs may be scattered, as with GPTQ's `desc_act`."""

    def __post_init__(self) -> None:
        if self.bits not in self.widths:
            raise UnsupportedSchemeError(f"{self.bits!r}-bit int weights")
        if self.group_size is not None and (self.group_size < 1 or self.group_size % UNIT):
            size = self.group_size
            raise UnsupportedSchemeError(f"groups of {size} weights, only for multiples of {UNIT}")

    @abstractmethod
    def read(self, parts: Mapping[str, Tensor]) -> Integers: ...

    @property
    def scheme(self) -> Scheme:
        return Scheme(GroupedWeight, frozenset(["input_order"] if self.reordered else []))

    @property
    def joined_parts(self) -> Collection[str]:
        return [*self.packed_parts, *([self.group_index] if self.reordered else [])]

    def translate(self, part: str, tensor: Tensor) -> NamedTensors:
        if part != self.group_index:
            yield part, tensor
            return
        order = self._input_order(tensor)
        if self.reordered:
            yield "input_order", order

    def qweight(self, parts: Mapping[str, Tensor]) -> Tensor:
        outputs, inputs, codes, scales, zeros = self.read(parts)
        size = self.group_size or inputs + -inputs % UNIT
        require_shape("scales", scales, outputs, -(-inputs // size))
        if scales.dtype not in SCALE_TYPES:
            raise RefusalError(f"The linear's scales have the type {scales.dtype}, not a float's.")
        require_finite(scales, "One of the linear's scales")
        if self.reordered:
            order = self._input_order(parts[self.group_index])
            require_shape("group indices", order, inputs)
            codes = (piece.index_select(1, order) for piece in codes)

        span = max(span for span in range(UNIT, _LARGEST_SPAN + 1, UNIT) if size % span == 0)
        groups, middle = torch.arange(0, inputs, span) // size, 2 ** (self.bits - 1)
        if zeros is not None:
            require_shape("zero points", zeros, *scales.shape)
            zeros = (zeros - middle).view(torch.int8)
            zeros = zeros if zeros.any() else None  # GPTQ stores them for symmetric weights too.
        rows = torch.empty(0, dtype=torch.uint8)
        for first, piece in zip(range(0, outputs, PIECE), codes, strict=True):
            own = slice(first, first + PIECE)
            shifts = None if zeros is None else zeros[own, groups]
            encoded = encode(piece, range(-middle, middle), span, scales[own, groups], zeros=shifts)
            rows = rows if first else encoded.new_empty(outputs, encoded.shape[1])
            rows[own] = encoded
        return rows

    def _input_order(self, groups: Tensor) -> Tensor:
        """Lists the inputs group by group."""
        in_order, order = groups.flatten().sort(stable=True)
        expected = torch.arange(len(order)) // (self.group_size or len(order))
        if not torch.equal(in_order.long(), expected):
            raise RefusalError("Its groups do not have the size that the config gives.")
        if not (self.reordered or torch.equal(groups, in_order)):
            raise RefusalError("Its groups are reordered, but the config says that they are not.")
        return order.int()


def unpacked(words: Tensor, bits: int) -> Tensor:
    """Returns the uint8 codes that each row of integers holds, from their lowest bits up."""
    codes = words.flatten().contiguous().view(torch.uint8)
    if bits == 4:
        pairs = codes.short()
        codes = (pairs | pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)
    elif bits < 4:  # Each 8 codes fill this many bytes.
        rows = functional.pad(codes.view(len(words), -1), (0, -words[0].nbytes % bits))
        runs = functional.pad(rows.view(-1, bits), (0, 4 - bits)).view(torch.int32)
        shifts = bits * torch.arange(8, dtype=torch.int32)
        codes = (runs >> shifts).to(torch.uint8).bitwise_and_(2**bits - 1)
    return codes.view(len(words), -1)


def matrix(parts: Mapping[str, Tensor], part: str, dtype: torch.dtype | None = None) -> Tensor:
    """Returns a part that must have two dimensions, and this type."""
    tensor = parts[part]
    if tensor.ndim != 2 or not tensor.numel() or dtype not in (None, tensor.dtype):
        raise RefusalError(
            f"The linear's {part} is {tensor.dtype} of shape {list(tensor.shape)}, not a matrix "
            f"of {dtype or 'numbers'}."
        )
    return tensor


def for_each_output(values: Tensor, outputs: int) -> Tensor:
    """Reshapes a per-tensor or per-channel value to [outputs, 1], as one group for each row."""
    values = values.reshape(-1, 1) if values.ndim < 2 else values
    return values.expand(outputs, 1) if values.numel() == 1 else values


def require_shape(what: str, tensor: Tensor, *shape: int) -> None:
    if tensor.shape != shape:
        raise RefusalError(
            f"The linear's {what} come to {list(tensor.shape)}, where its weights and the config "
            f"call for {list(shape)}."
        )
