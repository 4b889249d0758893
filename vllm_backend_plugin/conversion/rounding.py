"""Rounds a smoothed and rotated weight to 4 bits, with error feedback."""

import functools
import json
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from vllm_backend_ops import ops
from vllm_backend_ops.contracts.quantize import rotate
from vllm_backend_ops.formats.int4 import GROUP, TABLES, TOP_LEVEL, stored_groups
from vllm_backend_plugin.conversion.feedback import BLOCK, BlockFeedback

TABLES_FILE = Path(__file__).with_name("tables.json")

_HALF_STEPS = 160
"""The look-up tables' range, in half steps. Feedback may push a value past the top level."""
_WEIGHTS_AT_A_TIME = 1 << 22
_TINY = torch.finfo(torch.float32).tiny
_ERROR_STEP = 1 / 8
"""The int8 step, in levels, with which errors reach later blocks. An error is about one level."""


class Tables:
    def __init__(self, levels: Tensor) -> None:
        self.levels = levels
        # Whole levels change places at half steps, so the middle of one stands for all of it.
        middles = (torch.arange(-_HALF_STEPS, _HALF_STEPS) + 0.5) / 2
        self._errors, codes = (middles[:, None, None] - levels).square().min(dim=2)
        self._codes = codes.T.contiguous().to(torch.uint8)
        self._rounded = levels.gather(1, codes.T)
        self._ids = torch.arange(TABLES, dtype=torch.int32)

    def nearest(self, groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns each group's table with the least squared error, its codes, and their levels."""
        bins = (2 * groups).floor_().clamp_(-_HALF_STEPS, _HALF_STEPS - 1).add_(_HALF_STEPS).long()
        errors = functional.embedding_bag(bins, self._errors, mode="sum").view(torch.int32)
        # argmin is 15 times as slow as amin, so each error carries its table in its lowest bits.
        table_ids = errors.bitwise_and_(-TABLES).bitwise_or_(self._ids).amin(dim=1) % TABLES
        places = bins.add_(2 * _HALF_STEPS * table_ids[:, None])
        return table_ids.to(torch.uint8), self._codes.take(places), self._rounded.take(places)


@functools.cache
def built_in_tables() -> Tables:
    return Tables(torch.tensor(json.loads(TABLES_FILE.read_bytes()), dtype=torch.float32))


def round_weight(
    weight: Tensor, smooth: Tensor, rotation: int, feedback: Sequence[BlockFeedback] | None
) -> dict[str, Tensor]:
    """Returns the tensors that hold an [outputs, inputs] weight in 4 bits."""
    tables, stored, scales = built_in_tables(), [], []
    # The factors are shortened before the weights are rounded, so their 16 bits lose nothing.
    smooth = smooth.bfloat16()
    for rows in weight.split(max(1, _WEIGHTS_AT_A_TIME // weight.shape[1])):
        rotated = _smooth_and_rotate(rows, 1 / smooth.float(), rotation)
        peaks = torch.maximum(rotated.amax(dim=1), -rotated.amin(dim=1))
        steps = (peaks / TOP_LEVEL).clamp(min=_TINY).bfloat16()
        stored.append(_round_rows(rotated.div_(steps[:, None]), tables, feedback))
        scales.append(steps)
    tensors = {"qweight": torch.cat(stored), "per_channel_scale": torch.cat(scales)}
    return tensors | {"smooth": smooth, "tables": tables.levels.to(torch.int8)}


def _smooth_and_rotate(rows: Tensor, factors: Tensor, rotation: int) -> Tensor:
    """Smooths and rotates the rows, and pads them to whole groups."""
    rotated = rotate(rows * factors, rotation)
    return functional.pad(rotated, (0, padding)) if (padding := -len(factors) % GROUP) else rotated


def _round_rows(rows: Tensor, tables: Tables, feedback: Sequence[BlockFeedback] | None) -> Tensor:
    """Rounds the rows block by block, from the last inputs to the first."""
    errors = torch.empty(rows.shape, dtype=torch.int8)
    steps, stored = rows.new_full([len(rows)], _ERROR_STEP), []
    for start in reversed(range(0, rows.shape[1], BLOCK)):
        within, from_later, reach = feedback[start // BLOCK] if feedback else (None, None, 0)
        own, later = slice(start, start + BLOCK), slice(start + BLOCK, start + BLOCK + reach)
        wanted = block = rows[:, own].contiguous()
        if from_later:
            wanted = ops.int8_linear(errors[:, later], steps, *from_later, None, block)
        stored.append(_round_block(block, wanted, tables, within))
        errors[:, own] = block.div_(_ERROR_STEP).round_().clamp_(-127, 127)
    return torch.cat(stored[::-1], dim=1)


def _round_block(block: Tensor, wanted: Tensor, tables: Tables, feedback: Tensor | None) -> Tensor:
    """Rounds a block's groups from last to first, and leaves the rounding errors in `block`."""
    chosen = []
    for start in reversed(range(0, block.shape[1], GROUP)):
        own, later = slice(start, start + GROUP), slice(start + GROUP, None)
        values = wanted[:, own]
        if feedback is not None and own.stop < block.shape[1]:
            values = ops.linear(block[:, later], feedback[later, own].T.contiguous(), None, values)
        table_ids, codes, levels = tables.nearest(values)
        block[:, own] -= levels
        chosen.append((table_ids, codes))
    return stored_groups(*(torch.stack(each[::-1], dim=1) for each in zip(*chosen, strict=True)))
