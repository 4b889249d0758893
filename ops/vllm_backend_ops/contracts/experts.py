"""A mixture of experts: each token goes through the few gated MLPs that a router chose for it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vllm_backend_ops.contracts.activation import gated_activation, gated_activation_quant
from vllm_backend_ops.contracts.linear import int8_linear, linear
from vllm_backend_ops.contracts.quantize import quantize
from vllm_backend_ops.op import like_first, op


def _choices(logits: Tensor, top_k: int, *_: Any) -> tuple[Tensor, Tensor]:
    shape = logits.shape[0], top_k
    return logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape, dtype=torch.float32)


@op(fake=_choices)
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


def _mix(
    expert: Callable[[int, Tensor], Tensor],
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    residual: Tensor | None,
) -> Tensor:
    results = x.new_empty(*expert_ids.shape, x.shape[1], dtype=torch.float32)
    for index in expert_ids.unique().tolist():
        tokens, choices = torch.where(expert_ids == index)
        results[tokens, choices] = expert(index, x[tokens].float())
    mixed = (results * expert_weights[..., None]).sum(dim=1)
    return (mixed if residual is None else mixed + residual.float()).to(x.dtype)


def _row(stacked: Tensor | None, index: int) -> Tensor | None:
    return None if stacked is None else stacked[index]


@op(fake=like_first)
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
    """The weighted sum of the chosen experts' down(gated_activation(gate_up(x))), plus `residual`.

    `expert_ids` and `expert_weights` are as `route` returns them. The weights and biases are
    those of `linear`, stacked by expert. An expert that no token chose is not read.
    """

    def expert(index: int, rows: Tensor) -> Tensor:
        projected = linear.reference(rows, gate_up[index], _row(gate_up_bias, index))
        activated = gated_activation.reference(projected, activation)
        return linear.reference(activated, down[index], _row(down_bias, index))

    return _mix(expert, x, expert_ids, expert_weights, residual)


@op(fake=like_first)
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

    `x` is float, since each expert smooths it in its own way. This reference calls the selected
    `int8_linear`, as nothing else can read the packed weights.
    """

    def expert(i: int, rows: Tensor) -> Tensor:
        inputs = quantize.reference(rows, _row(gate_up_smooth, i), gate_up_rotation)
        projected = int8_linear(*inputs, gate_up[i], gate_up_scales[i], _row(gate_up_bias, i))
        activated = gated_activation_quant.reference(
            projected, activation, _row(down_smooth, i), down_rotation
        )
        return int8_linear(*activated, down[i], down_scales[i], _row(down_bias, i))

    return _mix(expert, x, expert_ids, expert_weights, residual)
