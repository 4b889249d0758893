"""The grouped format's row encoding, into which other tools' weights are repacked losslessly.

A row describes itself, so it may be split off, reordered or joined to rows of another layout. It
is a header, and then blocks of `span` inputs. Each weight is

    scale * fine scale * (level - zero) - offset * fine offset

where a block has one scale and perhaps an offset or a zero, each `group` inputs may have fine
factors, and each input has a code that names its level. Or else a row's blocks hold plain floats,
for a projection that was left unquantized beside quantized ones.
"""

import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from enum import IntEnum
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from vllm_backend_errors import RefusalError

UNIT = 32
"""The number of inputs that share an activation scale, and whose codes are packed together."""
HIGH_BIT_RUN = 8
"""The number of inputs that share a high bit."""
MOST_FINE_SPAN = 256
"""The most inputs in a block that has fine factors or high bits."""
BITS = 1, 2, 3, 4, 5, 6, 8
SCALE_TYPES = torch.float32, torch.bfloat16, torch.float16
FINE_TYPES = torch.int8, torch.uint8, torch.float8_e4m3fn
"""The types of fine factors. A uint8 is below 16, and is stored as a nibble.

Codes of more than 4 bits have only int8 ones.
"""
_HEADER = struct.Struct("8i2h2f16b")
HEADER_BYTES = _HEADER.size


class Shift(IntEnum):
    NONE, OFFSETS, ZEROS = range(3)


class Field(NamedTuple):
    name: str
    dtype: torch.dtype
    elements: int
    narrow: int = 0
    """If set, the elements are int32 words, filled from the bottom with values of so many bits."""

    @classmethod
    def of_narrow(cls, name: str, values: int, bits: int) -> Self:
        return cls(name, torch.int32, -(-values * bits // 32), bits)


@dataclass(frozen=True)
class Layout:
    """A row's header. It mirrors `GroupedLayout` in csrc/runtime/layouts.h."""

    bits: int
    """The bits of a code; or, if over 8, of a float weight, which has the `scale_type`."""
    span: int
    group: int
    """The number of inputs that share a fine factor, or 0 if there are none."""
    scale_type: int
    shift: int
    blocks: int
    first_input: int
    """The offset of the first input in its block. A tensor-parallel shard may begin inside one."""
    inputs: int
    fine_type: int = 0
    high_bits: int = 0
    """1 if each code has a further, highest bit, which a run of inputs share. `bits` is then 2."""
    first_nibble: float = 0
    nibble_step: float = 1
    """A nibble `n` stands for the fine factor `first_nibble + n * nibble_step`."""
    levels: tuple[int, ...] = (0,) * 16
    """The levels of the first 16 codes. They are consecutive above 4 bits, and 2 apart for 1."""

    @classmethod
    def of(cls, row: Tensor) -> Self:
        values = _HEADER.unpack(row[:HEADER_BYTES].cpu().numpy().tobytes())
        return cls(*values[:-16], values[-16:])  # type: ignore[call-arg]

    def header(self) -> Tensor:
        *sizes, levels = astuple(self)
        return torch.frombuffer(bytearray(_HEADER.pack(*sizes, *levels)), dtype=torch.uint8)

    @property
    def has_floats(self) -> bool:
        return self.bits > 8

    def fields(self) -> list[Field]:
        """Lists what a block holds, in order. Fine offsets come only with offsets."""
        scale_type = SCALE_TYPES[self.scale_type]
        if self.has_floats:
            return [Field("floats", scale_type, self.span)]
        offsets = self.shift == Shift.OFFSETS
        every = [
            Field("scales", scale_type, 1),
            Field("offsets", scale_type, int(offsets)),
            Field("zeros", torch.int8, int(self.shift == Shift.ZEROS)),
            self._fine_field("fine_scales", is_present=True),
            self._fine_field("fine_offsets", is_present=offsets),
            Field.of_narrow("high_bits", self.high_bits * self.span // HIGH_BIT_RUN, 1),
            Field("words", torch.int32, self.span // UNIT * self.bits),
        ]
        return [field for field in every if field.elements]

    def _fine_field(self, name: str, is_present: bool) -> Field:
        count = self.span // self.group if self.group and is_present else 0
        if FINE_TYPES[self.fine_type] == torch.uint8:
            return Field.of_narrow(name, count, 4)
        return Field(name, torch.int8, count)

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
    nibbles: tuple[float, float] = (0, 1),
    high_bits: Tensor | None = None,
) -> Tensor:
    """Encodes uint8 `codes` [outputs, inputs], which index the int8 `levels`, as uint8 rows.

    `scales`, and `offsets` of their dtype or int8 `zeros`, are [outputs, blocks]. The last block
    may be partly used. There is a fine factor for each 16 or 32 inputs, in one of `FINE_TYPES`.
    `nibbles` are the factor that a uint8 of 0 stands for, and the step from each to the next.
    With uint8 `high_bits`, there are 8 levels, and each 8 codes index the half that theirs names.
    """
    (outputs, inputs), has_high_bits = codes.shape, int(high_bits is not None)
    bits = (len(levels) - 1).bit_length() - has_high_bits
    counting = [*range(levels[0], 128, 2 if bits == 1 else 1)][: 2**bits]
    fits = 1 < bits <= 4 or list(levels) == counting
    if not fits or bits not in ((2,) if has_high_bits else BITS):
        raise ValueError(f"The format has no codes for the levels {levels}.")
    blocks = -(-inputs // span)
    group = 0 if fine_scales is None else blocks * span // fine_scales.shape[1]
    is_too_long = (group or has_high_bits) and span > MOST_FINE_SPAN
    if span % UNIT or group not in (0, UNIT // 2, UNIT) or is_too_long:
        raise ValueError(f"The format has no blocks of {span} inputs in groups of {group}.")
    shift = Shift.OFFSETS if offsets is not None else Shift.NONE if zeros is None else Shift.ZEROS
    sizes = bits, span, group, SCALE_TYPES.index(scales.dtype), shift, blocks, 0, inputs
    fine_type = 0 if fine_scales is None else FINE_TYPES.index(fine_scales.dtype)
    if fine_type and bits > 4:
        raise ValueError(f"The format has only int8 fine factors for {bits} bits.")
    layout = Layout(*sizes, fine_type, has_high_bits, *nibbles, (*levels, *[0] * 16)[:16])

    words = _pack_codes(
        functional.pad(codes, (0, -inputs % span)) if inputs % span else codes, bits
    )
    values = {"scales": scales, "offsets": offsets, "zeros": zeros, "words": words}
    values |= {"fine_scales": fine_scales, "fine_offsets": fine_offsets, "high_bits": high_bits}
    given = {name: value for name, value in values.items() if value is not None}
    for name, _, _, narrow in layout.fields():
        if narrow:
            given[name] = _pack_narrow(given[name].unflatten(1, (blocks, -1)), narrow)
        elif name.startswith("fine") and name in given:
            given[name] = given[name].view(torch.int8)
    return _rows(layout, outputs, given)


def encode_floats(weights: Tensor) -> Tensor:
    """Encodes float `weights` [outputs, inputs] as uint8 rows, bit for bit."""
    (outputs, inputs), kind = weights.shape, SCALE_TYPES.index(weights.dtype)
    layout = Layout(8 * weights.itemsize, UNIT, 0, kind, Shift.NONE, -(-inputs // UNIT), 0, inputs)
    return _rows(layout, outputs, {"floats": functional.pad(weights, (0, -inputs % UNIT))})


def _rows(layout: Layout, outputs: int, given: Mapping[str, Tensor]) -> Tensor:
    blocks = layout.blocks
    wanted = {
        each.name: (each.dtype, (outputs, blocks * each.elements)) for each in layout.fields()
    }
    if {name: (each.dtype, each.shape) for name, each in given.items()} != wanted:
        raise RefusalError(f"Its scales do not fit {outputs} rows of {blocks} blocks.")
    size = outputs, HEADER_BYTES + blocks * layout.block_bytes
    rows = next(iter(given.values())).new_empty(size, dtype=torch.uint8)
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
    if layout.has_floats:
        return values["floats"].float().flatten(1)
    for name in values.keys() & {"fine_scales", "fine_offsets"}:
        values[name] = _fine_factors(layout, values[name])

    def each(name: str, absent: int) -> Tensor | int:
        if (value := values.get(name)) is None:
            return absent
        return value.float().repeat_interleave(layout.span // value.shape[2], dim=2)

    codes = _unpack_codes(values["words"], layout.bits).int()
    if layout.high_bits:
        high = _unpack_narrow(values["high_bits"], 1).repeat_interleave(HIGH_BIT_RUN, dim=2)
        codes |= high[:, :, : layout.span] << layout.bits
    table = torch.tensor(layout.levels, device=body.device)
    levels = (table[codes] if layout.bits <= 4 else codes + layout.levels[0]).float()
    scaled = each("scales", 1) * each("fine_scales", 1) * (levels - each("zeros", 0))
    return (scaled - each("offsets", 0) * each("fine_offsets", 1)).flatten(1)


def _fine_factors(layout: Layout, stored: Tensor) -> Tensor:
    if (dtype := FINE_TYPES[layout.fine_type]) == torch.int8:
        return stored
    if dtype == torch.float8_e4m3fn:  # As in the kernels and in ggml, the last value is not NaN.
        return (stored.short() << 7 & ~0x4000).view(torch.float16).float() * 256
    nibbles = _unpack_narrow(stored, 4)[:, :, : layout.span // layout.group]
    return layout.first_nibble + nibbles.float() * layout.nibble_step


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


def _pack_narrow(values: Tensor, bits: int) -> Tensor:
    """Packs each block's uint8 values, [outputs, blocks, values], into whole int32 words."""
    padded = functional.pad(values, (0, -values.shape[2] % (32 // bits)))
    first, *others = padded.reshape(len(values), -1, 8 // bits).unbind(2)
    for index, other in enumerate(others, 1):
        first = first | other << index * bits
    return first.view(torch.int32)


def _unpack_narrow(words: Tensor, bits: int) -> Tensor:
    shifts = torch.arange(0, 32, bits, dtype=torch.int32, device=words.device)
    return (words[..., None] >> shifts & 2**bits - 1).flatten(2)


def _bit_planes(bits: int) -> Iterator[tuple[int, int]]:
    """Yields the width and the lowest bit of each bit plane into which a code is split."""
    for width in (8, 4, 2, 1):
        if bits & width:
            yield width, bits & ~(2 * width - 1)


def _pack_codes(codes: Tensor, bits: int) -> Tensor:
    """Packs codes into int32 words, one bit plane after another.

    Each byte holds that plane's bits of inputs that are four apart, the lowest first. Three bits
    unpack faster as four words of nibbles, of which the last is spread over the others' spare bits.
    """
    if bits == 3:
        words = _pack_codes(codes, 4).view(-1, 4)
        for index in range(3):
            words[:, index] |= (words[:, 3] >> index & 0x11111111) << 3
        return words[:, :3].reshape(len(codes), -1)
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
    if bits == 3:
        three = words.unflatten(2, (-1, 3))
        last = sum((three[..., index] >> 3 & 0x11111111) << index for index in range(3))
        four = torch.stack([*(three & 0x77777777).unbind(3), torch.as_tensor(last)], dim=3)
        return _unpack_codes(four.flatten(2), 4)
    units = words.view(torch.uint8).unflatten(2, (-1, bits, 1, 4))
    codes = units.new_zeros(*units.shape[:3], UNIT)
    for width, lowest in _bit_planes(bits):
        shifts = torch.arange(0, 8, width, dtype=torch.uint8, device=words.device)[:, None]
        pieces = units[:, :, :, lowest : lowest + width] >> shifts & 2**width - 1
        codes |= pieces.flatten(3) << lowest
    return codes.flatten(2)
