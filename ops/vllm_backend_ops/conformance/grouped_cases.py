"""Conformance cases for the grouped and fp8 formats."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from vllm_backend_ops.conformance.draw import ADDENDS, FLOATS, Case, Draw, cases_of, sum_roundings
from vllm_backend_ops.formats.fp8 import pack_fp8
from vllm_backend_ops.formats.grouped import pack_rows
from vllm_backend_ops.formats.grouped_rows import (
    BITS,
    FINE_TYPES,
    HIGH_BIT_RUN,
    encode,
    encode_floats,
    shard,
)

_LARGEST = 1 / 8
"""A bound on the size of any weight, and of each of its terms."""


def _levels(draw: Draw, bits: int, has_high_bits: bool) -> Sequence[int]:
    if bits == 1:
        return (first := draw.choice([-1, 0, 100])), first + 2
    if has_high_bits or (bits <= 4 and draw.choice([False, True])):
        # Kernels may multiply levels that lie close together in another way.
        return (draw.int8(2 ** (bits + has_high_bits)) >> draw.choice([0, 2, 3])).tolist()
    lowest = -(2**bits) // 2 if bits == 8 else draw.choice([0, -(2**bits) // 2])
    return range(lowest, lowest + 2**bits)


def _narrow(draw: Draw, bits: int, *shape: int) -> Tensor:
    return draw.int8(*shape).view(torch.uint8) + 128 >> 8 - bits


def _fine_factors(draw: Draw, dtype: torch.dtype, *shape: int) -> Tensor:
    """Draws factors whose size is at most 128."""
    if dtype == torch.float8_e4m3fn:
        return (draw.int8(*shape).float() ** 3 / 128**2).to(dtype)
    return _narrow(draw, 4, *shape) if dtype == torch.uint8 else draw.int8(*shape)


def _rows_maker(draw: Draw, inputs: int, first: int = 0) -> Callable[[int], Tensor]:
    """Draws a layout, and returns a function that draws a given number of rows in it."""
    bits, span, dtype = draw.choice(BITS), draw.choice([32, 64, 160, 256]), draw.choice(FLOATS)
    group, shift = draw.choice([0, 16, 32]), draw.choice([None, "offsets", "zeros"])
    fine_type = draw.choice(FINE_TYPES) if bits <= 4 else torch.int8
    nibbles = draw.choice([(0, 1), (1 / 8, 1 / 4), (-120, 16)])
    has_high_bits = bits == 2 and draw.choice([False, True])
    levels = _levels(draw, bits, has_high_bits)
    width, fine = first + inputs, 128 if group else 1
    blocks = -(-width // span)

    def make(outputs: int) -> Tensor:
        def coarse(size: float) -> Tensor:
            return ((draw.positive(outputs, blocks) - 0.6) * size * _LARGEST / fine).to(dtype)

        options: dict[str, Any] = {"nibbles": nibbles}
        if shift:
            options[shift] = coarse(1) if shift == "offsets" else draw.int8(outputs, blocks)
        for name in ("fine_scales", "fine_offsets")[: bool(group) * (1 + (shift == "offsets"))]:
            options[name] = _fine_factors(draw, fine_type, outputs, blocks * span // group)
        if has_high_bits:
            options["high_bits"] = _narrow(draw, 1, outputs, blocks * span // HIGH_BIT_RUN)
        rows = encode(_narrow(draw, bits, outputs, width), levels, span, coarse(1 / 128), **options)
        return shard(rows, range(first, width), width)

    return make


def _floats_maker(
    draw: Draw, inputs: int, first: int, dtype: torch.dtype
) -> Callable[[int], Tensor]:
    def make(outputs: int) -> Tensor:
        weights = ((draw.positive(outputs, first + inputs) - 0.6) * _LARGEST).to(dtype)
        return shard(encode_floats(weights), range(first, first + inputs), first + inputs)

    return make


def _joined(parts: list[Tensor]) -> Tensor:
    width = max(each.shape[1] for each in parts)
    return torch.cat([torch.nn.functional.pad(each, (0, width - each.shape[1])) for each in parts])


def _magnitude(x: Tensor) -> Tensor:
    return 2 * _LARGEST * x.float().abs().sum(dim=1, keepdim=True) + ADDENDS


@cases_of("group_scaled_linear")
def _group_scaled_linear(draw: Draw) -> Case:
    tokens = draw.tokens(draw.choice([6, 70, 300]))
    inputs, first = draw.size(1100), draw.choice([0, 0, 5, 48, 130])
    makers = [_rows_maker(draw, inputs, first) for _ in range(3)]
    if floats := draw.choice([None, None, draw.choice(FLOATS)]):
        makers[draw.choice([0, 1, 2])] = _floats_maker(draw, inputs, first, floats)
    sizes = [draw.size(100) for _ in makers]
    weight = pack_rows(_joined([make(size) for make, size in zip(makers, sizes, strict=True)]))
    order = None if floats else draw.maybe(draw.distinct(inputs + 7, inputs).int())
    smooth = None if floats else draw.maybe(draw.positive(inputs))
    x = draw.hostile_rows(tokens, inputs + (0 if order is None else 7))
    if floats == torch.bfloat16:  # A kernel may round the inputs so.
        x.copy_(x.bfloat16())
    arguments = {"x": x, "weight": weight, "outputs": sum(sizes), "input_order": order}
    arguments |= {"smooth": smooth} | draw.addends(tokens, sum(sizes))
    return Case(arguments, sum_roundings(inputs), _magnitude(x))


@cases_of("group_scaled_embedding")
def _group_scaled_embedding(draw: Draw) -> Case:
    rows, width = draw.size(100), draw.size(600)
    token_ids = draw.integers(0, rows, draw.tokens()).int()
    arguments = {"token_ids": token_ids, "weight": pack_rows(_rows_maker(draw, width)(rows))}
    return Case(arguments | {"width": width, "out_dtype": draw.dtype})


def _fp8(draw: Draw, outputs: int, inputs: int) -> Tensor:
    values = draw.integers(0, 256, outputs, inputs, dtype=torch.uint8)
    return pack_fp8(torch.where(values & 0x7F == 0x7F, 0, values))


@cases_of("fp8_linear")
def _fp8_linear(draw: Draw) -> Case:
    tokens, inputs, outputs = draw.tokens(70), draw.size(400), draw.size(200)
    size = draw.choice([inputs, 128, 20])
    first, x = draw.choice([0, size // 2]), draw.hostile_rows(tokens, inputs)
    scales = draw.positive(-(-(first + inputs) // size), outputs) * _LARGEST / 448
    arguments: dict[str, Any] = {
        "x": x,
        "weight": _fp8(draw, outputs, inputs),
        "weight_scales": scales,
    }
    arguments |= {"group_size": size, "first_input": first} | draw.addends(tokens, outputs)
    return Case(arguments, sum_roundings(inputs), _magnitude(x))


def grouped_fields(draw: Draw, experts: int, outputs: int, inputs: int) -> list[Any]:
    halves = [_rows_maker(draw, inputs, 8) for _ in range(2)]
    if floats := draw.choice([None, None, torch.float16]):
        halves[1] = _floats_maker(draw, inputs, 8, floats)
    packed = [pack_rows(_joined([make(outputs // 2) for make in halves])) for _ in range(experts)]
    sizes = (torch.full([experts], each, dtype=torch.int32) for each in (outputs, inputs))
    order, smooth = draw.positive(experts, inputs).argsort().int(), draw.positive(experts, inputs)
    optional = (None if floats else draw.maybe(each) for each in (order, smooth))
    return [torch.stack(packed), *sizes, *optional]


def fp8_fields(draw: Draw, experts: int, outputs: int, inputs: int) -> list[Any]:
    panels = torch.stack([_fp8(draw, outputs, inputs) for _ in range(experts)])
    scales = draw.positive(experts, -(-(3 + inputs) // 16), outputs) / (100 * inputs**0.5)
    return [panels, scales, *(torch.full([experts], each, dtype=torch.int32) for each in (16, 3))]
