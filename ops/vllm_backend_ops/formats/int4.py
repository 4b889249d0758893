"""The format with 4-bit weights and int8 inputs.

A row is cut into groups of 32 inputs. Each group names one of the linear's 256 tables, and each of
its codes names one of that table's 16 levels. So the weight is an int8 matrix, in 4.25 bits each.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from vllm_backend_errors import RefusalError
from vllm_backend_ops.contracts.linear import int8_embedding, int8_linear, with_addends
from vllm_backend_ops.contracts.quantize import quantize
from vllm_backend_ops.formats.int8 import CentredWeight, checked_rotation
from vllm_backend_ops.formats.weight import Int8Input, Stored, Weight
from vllm_backend_ops.op import op

GROUP, TABLES, LEVELS, TOP_LEVEL = 32, 256, 16, 63
_GROUP_BYTES, _PANEL = 1 + GROUP // 2, 16
_PANELS_AT_ONCE = 256  # A whole head would expand to gigabytes.


def stored_groups(table_ids: Tensor, codes: Tensor) -> Tensor:
    """Encodes [outputs, groups] table ids and [outputs, groups, 32] codes as checkpoint bytes."""
    pairs = codes[..., : GROUP // 2] | codes[..., GROUP // 2 :] << 4
    return torch.cat([table_ids[..., None], pairs], dim=-1).to(torch.uint8).flatten(1)


def pack_panels(qweight: Tensor) -> Tensor:
    """Turns a checkpoint's bytes into int8 [panels, groups * 272], which every backend reads.

    A panel has 16 outputs, in the order 0, 4, 8, 12, 1, 5 and so on. For each group, it holds their
    16 table ids, and then their 16 bytes of codes each.
    """
    padded = functional.pad(qweight, (0, 0, 0, -len(qweight) % _PANEL)).view(torch.int8)
    groups = padded.view(-1, 4, 4, qweight.shape[1] // _GROUP_BYTES, _GROUP_BYTES)
    groups = groups.permute(0, 3, 2, 1, 4)
    return torch.cat([groups[..., 0].flatten(2), groups[..., 1:].flatten(2)], dim=2).flatten(1)


def _unpack_levels(panels: Tensor, tables: Tensor) -> Tensor:
    """Expands packed panels to the int8 [outputs, inputs] matrix that they encode."""
    blocks = panels.unflatten(1, (-1, _PANEL * _GROUP_BYTES)).int() & 255
    ids, pairs = blocks[..., :_PANEL, None], blocks[..., _PANEL:].unflatten(2, (_PANEL, -1))
    levels = tables.flatten()[ids * LEVELS + torch.cat([pairs & 15, pairs >> 4], dim=-1)]
    return levels.unflatten(2, (4, 4)).permute(0, 3, 2, 1, 4).flatten(3).flatten(0, 2)


def _linear_output(x: Tensor, _: Tensor, weight: Tensor, scales: Tensor, *rest: Any) -> Tensor:
    return int8_linear.outputs(x, _, weight, scales, *rest[2:])


@op(outputs=_linear_output)
def int4_linear(
    x: Tensor,
    x_scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    tables: Tensor,
    first_input: int = 0,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    out_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """`int8_linear`, on the levels that `weight`, from `pack_panels`, chooses from `tables`.

    `tables` is int8 [256 * 16], from -64 to 63. `x` meets the weight's inputs from `first_input`
    on, which is under 32: a tensor-parallel rank's inputs may begin inside a group.
    """

    def products(panels: Tensor, scales: Tensor) -> Tensor:
        levels = _unpack_levels(panels, tables)[
            : len(scales), first_input : first_input + x.shape[1]
        ]
        return int8_linear.reference(x, x_scales, levels, scales)

    parts = weight.split(_PANELS_AT_ONCE), weight_scales.split(_PANELS_AT_ONCE * _PANEL)
    return with_addends(torch.cat([*map(products, *parts)], dim=1), bias, residual).to(out_dtype)


def _embedding_output(ids: Tensor, weight: Tensor, scales: Tensor, _: Tensor, *rest: Any) -> Tensor:
    return int8_embedding.outputs(ids, weight, scales, *rest)


@op(outputs=_embedding_output)
def int4_embedding(
    token_ids: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    tables: Tensor,
    smooth: Tensor,
    rotation: int = 1,
    out_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """`int8_embedding`, on a `weight` and `tables` as `int4_linear` takes them."""
    levels = _unpack_levels(weight.index_select(0, token_ids // _PANEL), tables)[:, : len(smooth)]
    places = torch.arange(len(token_ids), device=token_ids.device) * _PANEL + token_ids % _PANEL
    scales = weight_scales.index_select(0, token_ids).repeat_interleave(_PANEL)
    return int8_embedding.reference(places, levels, scales, smooth, rotation, out_dtype)


@dataclass(frozen=True)
class Int4Weight(Weight):
    """A 4-bit weight whose inputs are quantized to int8, with a scale for each token (W4A8)."""

    format = "int4"
    stored: ClassVar = {
        "qweight": Stored(torch.uint8, ("outputs", "inputs"), False, (GROUP, _GROUP_BYTES)),
        "per_channel_scale": Stored(torch.float32, ("outputs",), optional=False),
        "tables": Stored(torch.int8, (), optional=False, block=(1, TABLES * LEVELS)),
        "smooth": Stored(torch.float32, ("inputs",), optional=False),
        "rotation_block": Stored(torch.int32, (), optional=False),
        "mean_input": Stored(torch.float32, ("inputs",)),
        "mean_output": Stored(torch.float32, ("outputs",)),
    }

    panels: Tensor
    scales: Tensor
    smooth: Tensor
    rotation: int
    tables: Tensor
    first_input: int

    @classmethod
    def pack(cls, qweight: Tensor) -> Tensor:
        return pack_panels(qweight)

    @classmethod
    def load(cls, tensors: Mapping[str, Tensor], inputs: range) -> Weight:
        tables, rotation = tensors["tables"], checked_rotation(tensors, len(inputs))
        if tables.min() < -TOP_LEVEL - 1 or tables.max() > TOP_LEVEL:
            raise RefusalError("tables has levels outside -64 to 63. Quantize the model again.")
        own = tensors["qweight"], tensors["per_channel_scale"], tensors["smooth"]
        return CentredWeight.around(cls(*own, rotation, tables, inputs.start % GROUP), tensors)

    @property
    def int8_input(self) -> Int8Input:
        return Int8Input(self.smooth, self.rotation)

    def linear(self, x: Tensor, x_scales: Tensor | None, *addends: Tensor | None) -> Tensor:
        dtype = torch.float32
        if x_scales is None:
            dtype, (x, x_scales) = x.dtype, quantize(x, self.smooth, self.rotation)
        own = self.panels, self.scales, self.tables, self.first_input
        return int4_linear(x, x_scales, *own, addends[0], addends[1], dtype)

    def rows(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        own = self.panels, self.scales, self.tables, self.smooth, self.rotation
        return int4_embedding(ids, *own, dtype)
