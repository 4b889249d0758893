"""The grouped format's row encoding, into which other tools' weights are repacked losslessly.

A row describes itself, so it may be split off, reordered or joined to rows of another layout. It
is a header, and then blocks of `span` inputs. Each weight is

    scale * fine scale * (level - zero) - offset * fine offset

where a block has one scale and perhaps an offset or a zero, each `group` inputs may have int8 fine
factors, and each input has a code that names its level.
"""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from enum import IntEnum
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from vllm_backend_errors import RefusalError

UNIT = 32
"""The number of inputs that share an activation scale, and whose codes are packed together."""
BITS = 2, 3, 4, 5, 6, 8
SCALE_TYPES = torch.float32, torch.bfloat16, torch.float16
_HEADER = struct.Struct("8i16b")
HEADER_BYTES = _HEADER.size


class Shift(IntEnum):
    NONE, OFFSETS, ZEROS = range(3)


class Field(NamedTuple):
    name: str
    dtype: torch.dtype
    elements: int


@dataclass(frozen=True)
class Layout:
    """A row's header. It mirrors `GroupedLayout` in csrc/runtime/layouts.h."""

    bits: int
    span: int
    group: int
    """The number of inputs that share a fine factor, or 0 if there are none."""
    scale_type: int
    shift: int
    blocks: int
    first_input: int
    """The offset of the first input in its block. A tensor-parallel shard may begin inside one."""
    inputs: int
    levels: tuple[int, ...]
    """The levels of the first 16 codes. With more than 4 bits, all levels are consecutive."""

    @classmethod
    def of(cls, row: Tensor) -> Self:
        values = _HEADER.unpack(row[:HEADER_BYTES].cpu().numpy().tobytes())
        return cls(*values[:8], values[8:])  # type: ignore[call-arg]

    def header(self) -> Tensor:
        *sizes, levels = astuple(self)
        return torch.frombuffer(bytearray(_HEADER.pack(*sizes, *levels)), dtype=torch.uint8)

    def fields(self) -> list[Field]:
        """Lists what a block holds, in order. Fine offsets come only with offsets."""
        scale_type = SCALE_TYPES[self.scale_type]
        fine = self.span // self.group if self.group else 0
        offsets = self.shift == Shift.OFFSETS
        every = [
            Field("scales", scale_type, 1),
            Field("offsets", scale_type, int(offsets)),
            Field("zeros", torch.int8, int(self.shift == Shift.ZEROS)),
            Field("fine_scales", torch.int8, fine),
            Field("fine_offsets", torch.int8, fine * offsets),
            Field("words", torch.int32, self.span // UNIT * self.bits),
        ]
        return [field for field in every if field.elements]

    @property
    def field_bytes(self) -> list[int]:
        return [field.dtype.itemsize * field.elements for field in self.fields()]

    @property
    def block_bytes(self) -> int:
        return sum(self.field_bytes)

    def body(self, rows: Tensor) -> Tensor:
        """Returns the rows' bytes as [rows, blocks, block bytes]."""
        end = HEADER_BYTES + self.blocks * self.block_bytes
        return rows[:, HEADER_BYTES:end].unflatten(1, (self.blocks, self.block_bytes))


def encode(
    codes: Tensor,
    levels: Sequence[int],
    span: int,
    scales: Tensor,
    *,
    offsets: Tensor | None = None,
    zeros: Tensor | None = None,
    fine_scales: Tensor | None = None,
    fine_offsets: Tensor | None = None,
) -> Tensor:
    """Encodes uint8 `codes` [outputs, inputs], which index the int8 `levels`, as uint8 rows.

    `scales`, and `offsets` of their dtype or int8 `zeros`, are [outputs, blocks]. The last block
    may be partly used. The fine factors are int8, with one for each 16 or 32 inputs.
    """
    (outputs, inputs), bits = codes.shape, (len(levels) - 1).bit_length()
    counting = [*range(levels[0], min(levels[0] + 2**bits, 128))]
    if bits not in BITS or (bits > 4 and list(levels) != counting):
        raise ValueError(f"The format has no codes for the levels {levels}.")
    blocks = -(-inputs // span)
    group = 0 if fine_scales is None else blocks * span // fine_scales.shape[1]
    if span % UNIT or group not in (0, UNIT // 2, UNIT):
        raise ValueError(f"The format has no blocks of {span} inputs in groups of {group}.")
    shift = Shift.OFFSETS if offsets is not None else Shift.NONE if zeros is None else Shift.ZEROS
    kind, first_levels = SCALE_TYPES.index(scales.dtype), (*levels, *[0] * 16)[:16]
    layout = Layout(bits, span, group, kind, shift, blocks, 0, inputs, first_levels)

    words = _pack_codes(
        functional.pad(codes, (0, -inputs % span)) if inputs % span else codes, bits
    )
    values = {"scales": scales, "offsets": offsets, "zeros": zeros, "words": words}
    values |= {"fine_scales": fine_scales, "fine_offsets": fine_offsets}
    given = {name: value for name, value in values.items() if value is not None}
    wanted = {name: (dtype, (outputs, blocks * count)) for name, dtype, count in layout.fields()}
    if {name: (each.dtype, each.shape) for name, each in given.items()} != wanted:
        raise RefusalError(f"Its scales do not fit {outputs} rows of {blocks} blocks.")
    rows = codes.new_empty(outputs, HEADER_BYTES + blocks * layout.block_bytes)
    rows[:, :HEADER_BYTES] = layout.header()
    for name, place in zip(wanted, layout.body(rows).split(layout.field_bytes, 2), strict=True):
        place.copy_(given[name].flatten().contiguous().view(torch.uint8).view(place.shape))
    return rows


def decode(layout: Layout, body: Tensor) -> Tensor:
    """Dequantizes the result of `Layout.body` to float32, including inputs before `first_input`."""
    pieces = zip(layout.fields(), body.split(layout.field_bytes, 2), strict=True)
    values = {
        field.name: piece.flatten().clone().view(field.dtype).view(*body.shape[:2], field.elements)
        for field, piece in pieces
    }

    def each(name: str, absent: int) -> Tensor | int:
        if (value := values.get(name)) is None:
            return absent
        return value.float().repeat_interleave(layout.span // value.shape[2], dim=2)

    codes = _unpack_codes(values["words"], layout.bits).int()
    table = torch.tensor(layout.levels, device=body.device)
    levels = (table[codes] if layout.bits <= 4 else codes + layout.levels[0]).float()
    scaled = each("scales", 1) * each("fine_scales", 1) * (levels - each("zeros", 0))
    return (scaled - each("offsets", 0) * each("fine_offsets", 1)).flatten(1)


def shard(rows: Tensor, own: range, all_inputs: int) -> Tensor:
    """Keeps the blocks that hold a rank's `own` inputs. The rows have one layout."""
    whole = Layout.of(rows[0])
    if whole.inputs != all_inputs:
        raise RefusalError(f"It has {whole.inputs} inputs, not {all_inputs}.")
    if len(own) == all_inputs:
        return rows
    body = whole.body(rows)[:, own.start // whole.span : -(-own.stop // whole.span)]
    part = replace(whole, blocks=body.shape[1], first_input=own.start % whole.span, inputs=len(own))
    return torch.cat([part.header().expand(len(rows), -1), body.flatten(1)], dim=1)


def _bit_planes(bits: int) -> Iterator[tuple[int, int]]:
    """Yields the width and the lowest bit of each bit plane into which a code is split."""
    for width in (8, 4, 2, 1):
        if bits & width:
            yield width, bits & ~(2 * width - 1)


def _pack_codes(codes: Tensor, bits: int) -> Tensor:
    """Packs codes into int32 words, one bit plane after another.

    Each byte holds that plane's bits of inputs that are four apart, the lowest first.
    """
    steps = codes.flatten().contiguous().view(torch.int32).view(-1, UNIT // 4)
    planes = []
    for width, lowest in _bit_planes(bits):
        pieces = steps if width == bits else steps >> lowest & 0x01010101 * (2**width - 1)
        first, *others = pieces.unflatten(1, (width, -1)).unbind(2)
        for index, other in enumerate(others, 1):
            first = first | other << index * width
        planes.append(first)
    return torch.cat(planes, dim=1).view(len(codes), -1)


def _unpack_codes(words: Tensor, bits: int) -> Tensor:
    units = words.view(torch.uint8).unflatten(2, (-1, bits, 1, 4))
    codes = units.new_zeros(*units.shape[:3], UNIT)
    for width, lowest in _bit_planes(bits):
        shifts = torch.arange(0, 8, width, dtype=torch.uint8, device=words.device)[:, None]
        pieces = units[:, :, :, lowest : lowest + width] >> shifts & 2**width - 1
        codes |= pieces.flatten(3) << lowest
    return codes.flatten(2)
