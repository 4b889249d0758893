"""Conformance cases for linears, embeddings, routers and experts."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from vllm_backend_ops.conformance.draw import (
    ADDENDS,
    BFLOAT16_ROUNDINGS,
    FLOATS,
    STEP_ROUNDINGS,
    Case,
    Draw,
    Unpacked,
    cases_of,
    sum_roundings,
)
from vllm_backend_ops.conformance.grouped_cases import fp8_fields, grouped_fields
from vllm_backend_ops.contracts.activation import gated_activation
from vllm_backend_ops.formats.int4 import int4_linear, pack_panels
from vllm_backend_ops.formats.weight import FORMATS


def _sizes(draw: Draw) -> tuple[int, int, int]:
    if draw.seed == 8:  # more than a GPU's largest tiles
        return 1100, 140, 270
    return draw.tokens(70), draw.size(300), draw.size(150)


def _magnitude(x: Tensor, weight: Tensor) -> Tensor:
    return x.float().abs() @ weight.float().abs().T + ADDENDS


@cases_of("linear")
def _linear(draw: Draw) -> Case:
    tokens, inputs, outputs = _sizes(draw)
    x = draw.hostile_rows(tokens, inputs)
    weight = draw.rows(outputs, inputs, scale=inputs**-0.5, dtype=draw.choice(FLOATS))
    arguments = {"x": x, "weight": weight} | draw.addends(tokens, outputs)
    roundings, terms = sum_roundings(inputs), _magnitude(x, weight)
    if weight.dtype == torch.bfloat16:  # Each input may move to its nearest bfloat16.
        moved = (x.float() - x.bfloat16().float()).abs() @ weight.float().abs().T
        terms = terms + moved / (roundings * torch.finfo(torch.float32).eps)
    return Case(arguments, roundings, terms)


@cases_of("weight_only_linear")
def _weight_only_linear(draw: Draw) -> Case:
    tokens, outputs, groups = draw.tokens(70), draw.size(150), draw.choice([1, 3])
    x = draw.hostile_rows(tokens, groups * draw.size(100))
    arguments = {
        "x": x,
        "weight": draw.int8(outputs, x.shape[1]),
        "weight_scales": draw.positive(outputs, groups) / 256,
        "weight_zeros": draw.maybe(draw.int8(outputs, groups)),
    }
    magnitude = _magnitude(x, torch.ones(outputs, x.shape[1]))
    return Case(arguments | draw.addends(tokens, outputs), sum_roundings(x.shape[1]), magnitude)


@cases_of("int8_linear")
def _int8_linear(draw: Draw) -> Case:
    tokens, inputs, outputs = _sizes(draw)
    x, weight = draw.apart(draw.int8(tokens, inputs)), draw.int8(outputs, inputs)
    x_scales, weight_scales = draw.positive(tokens) / 128, draw.positive(outputs) / 128
    arguments = {"x": x, "x_scales": x_scales, "weight": Unpacked(weight)}
    arguments |= {"weight_scales": weight_scales, "out_dtype": draw.dtype}
    # The sums are exact, so only the epilogue rounds.
    magnitude = (x.double() @ weight.double().T).abs() / 128**2 + ADDENDS
    return Case(arguments | draw.addends(tokens, outputs), 8, magnitude)


@cases_of("int8_embedding")
def _int8_embedding(draw: Draw) -> Case:
    rows, rotation = draw.size(100), draw.choice([1, 2, 8, 64])
    width = rotation * draw.size(300 // rotation)
    token_ids = draw.integers(0, rows, draw.tokens()).int()
    scales, smooth = draw.positive(rows) / 128, draw.positive(width)
    arguments = {"token_ids": token_ids, "weight": Unpacked(draw.int8(rows, width))}
    arguments |= {"weight_scales": scales, "smooth": smooth, "rotation": rotation}
    largest = 128 * rotation**0.5 * scales[token_ids, None] * smooth
    return Case(arguments | {"out_dtype": draw.dtype}, sum_roundings(rotation), largest)


def _panels(draw: Draw, outputs: int, inputs: int) -> Tensor:
    return pack_panels(draw.int8(outputs, -(-inputs // 32) * 17).view(torch.uint8))


@cases_of("int4_linear")
def _int4_linear(draw: Draw) -> Case:
    (tokens, inputs, outputs), first_input = _sizes(draw), draw.choice([0, 0, 5, 16, 31])
    x = draw.apart(draw.int8(tokens, inputs))
    arguments = {
        "x": x,
        "x_scales": draw.positive(tokens) / 128,
        "weight": _panels(draw, outputs, first_input + inputs),
        "weight_scales": draw.positive(outputs) / 64,
        "tables": draw.int8(256 * 16) >> 1,
        "first_input": first_input,
    }
    magnitude = int4_linear.reference(**arguments).abs() + ADDENDS  # type: ignore[arg-type]
    arguments |= {"out_dtype": draw.dtype} | draw.addends(tokens, outputs)
    return Case(arguments, 8, magnitude)


@cases_of("int4_embedding")
def _int4_embedding(draw: Draw) -> Case:
    case = _int8_embedding(draw)
    panels = _panels(draw, *case.arguments["weight"].weight.shape)
    return replace(
        case, arguments=case.arguments | {"weight": panels, "tables": draw.int8(256 * 16) >> 1}
    )


@cases_of("zero_point_terms")
def _zero_point_terms(draw: Draw) -> Case:
    tokens, inputs, outputs = _sizes(draw)
    arguments = {
        "x": draw.apart(draw.int8(tokens, inputs)),
        "x_scales": draw.positive(tokens) / 128,
        "x_zeros": draw.maybe(draw.int8(tokens).float()),
        "weight_scales": draw.positive(outputs) / 128,
        "weight_zeros": draw.int8(outputs).float(),
        "weight_sums": draw.int8(outputs, inputs).sum(dim=1).float(),
        "residual": draw.maybe(draw.rows(tokens, outputs)),
    }
    return Case(arguments, 8, 3 * inputs + ADDENDS)


@cases_of("grouped_linear")
def _grouped_linear(draw: Draw) -> Case:
    blocks, inputs, outputs = draw.size(4), draw.size(70), draw.size(70)
    x = draw.hostile_rows(draw.tokens(60), blocks * inputs)
    weight = draw.rows(blocks, inputs, outputs, scale=inputs**-0.5)
    arguments = {"x": x, "weight": weight, "bias": draw.maybe(draw.normal(blocks, outputs))}
    return Case(arguments, sum_roundings(inputs), _magnitude(x, torch.block_diag(*weight).T))


@cases_of("route")
def _route(draw: Draw) -> Case:
    experts = draw.size(130)
    logits = draw.rows(draw.tokens(), experts, scale=3).round_()  # with many ties
    choices = {"top_k": draw.size(min(experts, 8)), "renormalize": draw.choice([False, True])}
    return Case({"logits": logits} | choices, sum_roundings(experts))


@cases_of("grouped_route")
def _grouped_route(draw: Draw) -> Case:
    groups, size = draw.size(8), draw.size(20)
    top_groups, experts = draw.size(groups), groups * size
    arguments = {
        "logits": draw.rows(draw.tokens(), experts, scale=2).round_(),
        "top_k": draw.size(min(top_groups * size, 8)),
        "renormalize": draw.choice([False, True]),
        "scoring": draw.choice(["softmax", "sigmoid"]),
        "bias": draw.maybe(draw.normal(experts, scale=0.3, dtype=torch.float32)),
        "groups": groups,
        "top_groups": top_groups,
        "scales": draw.maybe(draw.positive(experts)),
    }
    return Case(arguments, sum_roundings(experts))


def _moe_arguments(draw: Draw) -> tuple[dict[str, Any], int, int, int]:
    tokens, experts = draw.tokens(), draw.size(6)
    width, inner = 4 * draw.size(20), 4 * draw.size(20)
    top_k = draw.size(experts)
    arguments = {
        "x": draw.rows(tokens, width),
        "expert_ids": draw.positive(tokens, experts).argsort()[:, :top_k].int().contiguous(),
        "expert_weights": draw.positive(tokens, top_k) / top_k,
        "activation": draw.choice(["silu", "gelu_tanh", "clamped_swiglu"]),
        "gate_up_bias": draw.maybe(draw.normal(experts, 2 * inner)),
        "down_bias": draw.maybe(draw.normal(experts, width)),
        "residual": draw.maybe(draw.rows(tokens, width)),
    }
    return arguments, experts, width, inner


def _float_experts(draw: Draw) -> Case:
    """Draws float experts. Nothing is rounded to int8, so the tolerance is far tighter."""
    arguments, experts, width, inner = _moe_arguments(draw)
    for name, outputs, inputs in (("gate_up", 2 * inner, width), ("down", width, inner)):
        arguments[f"{name}_format"] = "float"
        arguments[name] = _stacked_fields(draw, "float", experts, outputs, inputs)
    roundings = sum_roundings(width) + sum_roundings(inner)
    terms: Tensor | float = inner**0.5 + ADDENDS
    if draw.dtype == torch.bfloat16:
        terms = terms + _down_magnitude(arguments) * BFLOAT16_ROUNDINGS / roundings
    return Case(arguments, roundings, terms)


def _down_magnitude(arguments: dict[str, Any]) -> Tensor:
    ids, biases = arguments["expert_ids"], arguments["gate_up_bias"]
    projected = torch.einsum(
        "tk,tcnk->tcn", arguments["x"].float(), arguments["gate_up"][0][ids].float()
    )
    projected += 0 if biases is None else biases[ids]
    inputs = gated_activation.reference(projected, arguments["activation"]).abs()
    weights = arguments["down"][0][ids].float().abs()
    return torch.einsum("tc,tck,tcnk->tn", arguments["expert_weights"], inputs, weights)


def _stacked_fields(draw: Draw, kind: str, experts: int, outputs: int, inputs: int) -> list[Any]:
    if kind == "float":
        return [draw.normal(experts, outputs, inputs, scale=inputs**-0.5)]
    if kind in ("grouped", "fp8"):
        return (grouped_fields if kind == "grouped" else fp8_fields)(draw, experts, outputs, inputs)
    values, step = draw.int8(experts, outputs, inputs), 1 / (128 * inputs**0.5)
    if kind == "weight_only":
        groups = experts, outputs, draw.choice([1, 4])
        return [values, draw.positive(*groups) * step, draw.maybe(draw.int8(*groups))]
    scales, smooth = draw.positive(experts, outputs) * step, draw.positive(experts, inputs)
    rotation = torch.full([experts], draw.choice([1, 4]), dtype=torch.int32)
    if kind == "int4":
        panels = torch.stack([_panels(draw, outputs, 8 + inputs) for _ in range(experts)])
        tables, first_input = draw.int8(experts, 256 * 16) >> 1, torch.full_like(rotation, 8)
        return [panels, 2 * scales, smooth, rotation, tables, first_input]
    zeros: Any = [draw.integers(-9, 9, experts, outputs).float(), values.sum(dim=-1).float()]
    if kind == "int8":
        fields = [Unpacked(values), scales, draw.maybe(smooth), rotation]
        return [*fields, *(draw.maybe(zeros) or [None, None])]
    static_zero = draw.maybe(draw.integers(-9, 9, experts).int())
    steps = 1 if static_zero is None else 32  # Static inputs are measured in steps.
    return [Unpacked(values), scales / steps, smooth * steps, rotation, *zeros, static_zero]


@cases_of("stacked_experts")
def _stacked_experts(draw: Draw) -> Case:
    if draw.choice([False, False, True]):
        return _float_experts(draw)
    arguments, experts, width, inner = _moe_arguments(draw)
    for name, outputs, inputs in (("gate_up", 2 * inner, width), ("down", width, inner)):
        kind = arguments[f"{name}_format"] = draw.choice(sorted(FORMATS))
        arguments[name] = _stacked_fields(draw, kind, experts, outputs, inputs)
    return Case(arguments, STEP_ROUNDINGS)
