"""The experts op: each token goes through the few gated MLPs that a router chose for it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vllm_backend_ops.contracts.activation import gated_activation
from vllm_backend_ops.formats.weight import FORMATS
from vllm_backend_ops.op import like_first, op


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
