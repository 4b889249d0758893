"""The grouped format: integer weights with block scales, as in GPTQ, AWQ and GGUF.

The weights are not rotated, so the inputs are quantized with a scale for each 32 values.
`grouped_rows` defines the encoding.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from vllm_backend_errors import RefusalError
from vllm_backend_ops.contracts.linear import with_addends
from vllm_backend_ops.formats.grouped_rows import HEADER_BYTES, UNIT, Layout, decode, encode, shard
from vllm_backend_ops.formats.weight import Stored, Weight
from vllm_backend_ops.op import op

_PANEL, _LINE = 16, 64
_PANELS_AT_ONCE = 32  # Its working copies then stay in the processor's cache.


def pack_rows(rows: Tensor) -> Tensor:
    """Packs encoded rows into flat int8 bytes, with one part for each run of rows of one layout.

    A part is a line of 64 bytes with the header and the int32 count of its outputs, then panels of
    16 outputs, then zeros to the end of a line. In a panel, each element of each field of each
    block is followed by the same element of the other outputs. Floats stay in plain rows, which are
    padded to a multiple of 16.
    """
    changes = (rows[1:, :HEADER_BYTES] != rows[:-1, :HEADER_BYTES]).any(dim=1).nonzero() + 1
    edges = pairwise([0, *changes.flatten().tolist(), len(rows)])
    parts = [_pack_part(rows[begin:end]) for begin, end in edges]
    return (torch.cat(parts) if parts[1:] else parts[0]).view(torch.int8)


def _pack_part(rows: Tensor) -> Tensor:
    if not (layout := Layout.of(rows[0])).bits:
        raise RefusalError("qweight lacks one of its projections. Copy the model again.")
    part = rows.new_zeros(_part_bytes(layout, len(rows)))
    part[:HEADER_BYTES] = layout.header()
    part[HEADER_BYTES:_LINE].view(torch.int32)[0] = len(rows)
    if layout.has_floats:
        _float_view(layout, part).copy_(layout.body(rows))
        return part
    places = (each.split(_PANELS_AT_ONCE) for each in _field_views(layout, part))
    for some, *own in zip(rows.split(_PANELS_AT_ONCE * _PANEL), *places, strict=True):
        body = layout.body(functional.pad(some, (0, 0, 0, -len(some) % _PANEL)))
        pieces = body.unflatten(0, (-1, _PANEL)).split(layout.field_bytes, dim=3)
        for field, piece, place in zip(layout.fields(), pieces, own, strict=True):
            # Whole elements are transposed far faster than their bytes.
            elements = piece.flatten().clone().view(field.dtype).view(*piece.shape[:3], -1)
            place.view(field.dtype).unflatten(2, (-1, _PANEL)).copy_(elements.permute(0, 2, 3, 1))
    return part


def _part_bytes(layout: Layout, outputs: int) -> int:
    size = -(-outputs // _PANEL) * _PANEL * layout.blocks * layout.block_bytes
    return _LINE + size + -size % _LINE


def _output_count(part: Tensor) -> int:
    return int(part[HEADER_BYTES:_LINE].clone().view(torch.int32)[0])


def _float_view(layout: Layout, part: Tensor) -> Tensor:
    """Returns the bytes of a part in floats, as [outputs, blocks, bytes]."""
    shape = torch.Size([_output_count(part), layout.blocks, layout.block_bytes])
    return part[_LINE : _LINE + shape.numel()].view(shape)


def _field_views(layout: Layout, part: Tensor) -> tuple[Tensor, ...]:
    """Returns each field's bytes in a part, as [panels, blocks, bytes]."""
    shape = torch.Size(
        [-(-_output_count(part) // _PANEL), layout.blocks, _PANEL * layout.block_bytes]
    )
    blocks = part[_LINE : _LINE + shape.numel()].view(shape)
    return blocks.split([_PANEL * size for size in layout.field_bytes], dim=2)


def _parts(packed: Tensor) -> Iterator[tuple[Layout, Tensor]]:
    """Yields the layout and the bytes of each part of a packed weight."""
    rest = packed.view(torch.uint8)
    while len(rest):
        layout = Layout.of(rest)
        size = _part_bytes(layout, _output_count(rest))
        yield layout, rest[:size]
        rest = rest[size:]


def _dequantize(layout: Layout, part: Tensor, ids: Tensor) -> Tensor:
    """Returns the float32 weights of the outputs `ids` of a part."""
    body = _float_view(layout, part)[ids] if layout.has_floats else _from_panels(layout, part, ids)
    return decode(layout, body)[:, layout.first_input : layout.first_input + layout.inputs]


def _from_panels(layout: Layout, part: Tensor, ids: Tensor) -> Tensor:
    panels, lanes = ids // _PANEL, ids % _PANEL
    pieces = [
        place.unflatten(2, (field.elements, _PANEL, -1))[panels, :, :, lanes].flatten(2)
        for field, place in zip(layout.fields(), _field_views(layout, part), strict=True)
    ]
    return torch.cat(pieces, dim=2)


def _fake_quantize(x: Tensor, first_input: int) -> Tensor:
    """Rounds each unit of 32 inputs to int8 and back, as the kernels quantize them."""
    before = first_input % UNIT
    units = functional.pad(x, (before, -(before + x.shape[1]) % UNIT)).unflatten(1, (-1, UNIT))
    steps = (units.abs().amax(dim=2, keepdim=True) / 127).clamp(min=torch.finfo(x.dtype).tiny)
    return ((units / steps).round() * steps).flatten(1)[:, before : before + x.shape[1]]


def _linear_output(x: Tensor, _: Tensor, outputs: int, *rest: Any) -> Tensor:
    return x.new_empty(x.shape[0], outputs)


@op(outputs=_linear_output)
def group_scaled_linear(
    x: Tensor,
    weight: Tensor,
    outputs: int,
    input_order: Tensor | None = None,
    smooth: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`linear`, on a `weight` from `pack_rows` that has this many `outputs`.

    The weight's inputs are the columns of `x` that the int32 `input_order` names, times the float32
    `smooth`. They are rounded to int8 in units of 32, aligned with the blocks, with a scale each.
    Rows in floats take `x` as `linear` does, and allow neither `input_order` nor `smooth`.
    """
    parts = list(_parts(weight))
    inputs = (x if input_order is None else x.index_select(1, input_order)).float()
    rounded = _fake_quantize(inputs if smooth is None else inputs * smooth, parts[0][0].first_input)
    products = []
    for layout, part in parts:
        weights = _dequantize(layout, part, torch.arange(_output_count(part), device=x.device))
        products.append((inputs if layout.has_floats else rounded) @ weights.T)
    return with_addends(torch.cat(products, dim=1), bias, residual).to(x.dtype)


def _embedding_output(token_ids: Tensor, _: Tensor, width: int, *rest: Any) -> Tensor:
    return token_ids.new_empty(token_ids.shape[0], width, dtype=rest[0] if rest else torch.float32)


@op(outputs=_embedding_output)
def group_scaled_embedding(
    token_ids: Tensor, weight: Tensor, width: int, out_dtype: torch.dtype = torch.float32
) -> Tensor:
    """The rows of the int32 `token_ids`. `weight` is from `pack_rows`, in one layout of codes."""
    [(layout, part)] = _parts(weight)
    return _dequantize(layout, part, token_ids).to(out_dtype).contiguous()


@dataclass(frozen=True)
class GroupedWeight(Weight):
    """A weight in the grouped format. `input_order` permutes the inputs, as GPTQ's act-order."""

    format = "grouped"
    stored: ClassVar = {
        "qweight": Stored(torch.uint8, ("outputs", "inputs"), optional=False, shard=shard),
        "input_order": Stored(torch.int32, ("inputs",)),
        "smooth": Stored(torch.float32, ("inputs",)),
    }

    packed: Tensor
    outputs: int
    inputs: int
    input_order: Tensor | None
    smooth: Tensor | None

    @classmethod
    def sample(cls) -> Tensor:
        numbers = torch.arange(32 * 64, device="cpu").view(32, 64)
        return encode((numbers % 61).to(torch.uint8), range(-32, 32), 32, numbers[:, :2].half())

    @classmethod
    def pack(cls, qweight: Tensor) -> Tensor:
        return pack_rows(qweight)

    @classmethod
    def load(cls, tensors: Mapping[str, Tensor], inputs: range) -> Weight:
        outputs = sum(_output_count(part) for _, part in _parts(tensors["qweight"]))
        optional = tensors.get("input_order"), tensors.get("smooth")
        return cls(tensors["qweight"], outputs, len(inputs), *optional)

    def linear(self, x: Tensor, x_scales: Tensor | None, *addends: Tensor | None) -> Tensor:
        own = self.packed, self.outputs, self.input_order, self.smooth
        return group_scaled_linear(x, *own, *addends)

    def rows(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        if self.input_order is not None or self.smooth is not None:
            raise NotImplementedError
        return group_scaled_embedding(ids, self.packed, self.inputs, dtype)
