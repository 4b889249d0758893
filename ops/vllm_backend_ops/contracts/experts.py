"""A mixture of experts: each token goes through the few gated MLPs that a router chose for it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vllm_backend_ops.contracts.activation import gated_activation
from vllm_backend_ops.formats.floats import FloatWeight
from vllm_backend_ops.formats.int8 import Int8Weight
from vllm_backend_ops.formats.weight import FORMATS
from vllm_backend_ops.op import like_first, op


def _choices(logits: Tensor, top_k: int, *_: Any) -> tuple[Tensor, Tensor]:
    shape = logits.shape[0], max(top_k, 0)
    return logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape, dtype=torch.float32)


@op(outputs=_choices)
def route(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    """Each token's `top_k` best experts in int32, best first, and their float32 weights.

    A tie goes to the lower index. The weights are a softmax over all the experts' `logits`, or
    with `renormalize` over the chosen ones'.
    """
    if not 0 < top_k <= logits.shape[1]:
        raise ValueError(f"top_k must be from 1 to the {logits.shape[1]} experts, not {top_k}")
    ranked, expert_ids = logits.float().sort(dim=-1, descending=True, stable=True)
    weights = (ranked[:, :top_k] if renormalize else ranked).softmax(dim=-1)
    return expert_ids[:, :top_k].int().contiguous(), weights[:, :top_k].contiguous()


@op(outputs=_choices)
def grouped_route(
    logits: Tensor,
    top_k: int,
    renormalize: bool,
    scoring: str,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    scales: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`route`, by scores that are a softmax or a sigmoid of the logits, as `scoring` says.

    Experts are chosen by their scores plus `bias`, within the `top_groups` best of `groups` equal
    groups. A group counts as its best expert, or with a bias as the sum of its best two. The
    weights are the scores, which `renormalize` makes sum to 1, times each expert's `scales`.
    """
    if scoring not in ("softmax", "sigmoid"):
        raise ValueError(f"scoring must be softmax or sigmoid, not {scoring}")
    scores = logits.float().sigmoid() if scoring == "sigmoid" else logits.float().softmax(dim=-1)
    biased = (scores if bias is None else scores + bias.float()).unflatten(1, (groups, -1))
    worth = biased.sort(descending=True).values[..., : 1 if bias is None else 2].sum(dim=-1)
    ranks = worth.argsort(descending=True, stable=True).argsort()
    allowed = biased.masked_fill(ranks[..., None] >= top_groups, -torch.inf).flatten(1)
    expert_ids, _ = route.reference(allowed, top_k, False)
    weights = scores.gather(1, expert_ids.long())
    if renormalize:
        weights = weights / (weights.sum(dim=1, keepdim=True) + 1e-20)
    return expert_ids, weights if scales is None else weights * scales.float()[expert_ids]


@op(outputs=like_first)
def stacked_experts(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up_format: str,
    gate_up: Sequence[Tensor | None],
    down_format: str,
    down: Sequence[Tensor | None],
    activation: str,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """The weighted sum of the chosen experts' down(gated_activation(gate_up(x))), plus `residual`.

    `expert_ids` and `expert_weights` are as `route` returns them. Each linear is the name of a
    weight format, and its fields stacked by expert. An expert that no token chose is not read.
    This reference calls the selected backend's linears, as nothing else can read packed weights.
    """

    def linear(kind: str, stacked: Any, biases: Tensor | None, index: int, rows: Tensor) -> Tensor:
        bias = None if biases is None else biases[index]
        return FORMATS[kind].of_expert(stacked, index).linear(rows, None, bias, None)

    results = x.new_empty(*expert_ids.shape, x.shape[1], dtype=torch.float32)
    for index in expert_ids.unique().tolist():
        tokens, choices = torch.where(expert_ids == index)
        projected = linear(gate_up_format, gate_up, gate_up_bias, index, x[tokens].float())
        activated = gated_activation.reference(projected, activation)
        results[tokens, choices] = linear(down_format, down, down_bias, index, activated)
    mixed = (results * expert_weights[..., None]).sum(dim=1)
    return (mixed if residual is None else mixed + residual.float()).to(x.dtype)


@op(outputs=like_first)
def experts(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    activation: str,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`stacked_experts`, on the weights and biases of `linear`, stacked by expert."""
    weights = FloatWeight.format, [gate_up], FloatWeight.format, [down]
    addends = gate_up_bias, down_bias, residual
    return stacked_experts.reference(x, expert_ids, expert_weights, *weights, activation, *addends)


@op(outputs=like_first)
def int8_experts(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up: Tensor,
    gate_up_scales: Tensor,
    gate_up_smooth: Tensor | None,
    gate_up_rotation: int,
    down: Tensor,
    down_scales: Tensor,
    down_smooth: Tensor | None,
    down_rotation: int,
    activation: str,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`experts`, with each linear a `quantize` and an `int8_linear`, their tensors stacked.

    `x` is float, since each expert smooths it in its own way.
    """
    rotations = torch.tensor([[gate_up_rotation], [down_rotation]]).expand(2, len(gate_up))
    first = Int8Weight.format, [gate_up, gate_up_scales, gate_up_smooth, rotations[0]]
    second = Int8Weight.format, [down, down_scales, down_smooth, rotations[1]]
    rest: Any = *first, *second, activation, gate_up_bias, down_bias, residual
    return stacked_experts.reference(x, expert_ids, expert_weights, *rest)
