"""The feed-forward block that sends each token through a few experts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.distributed import get_tp_group
from vllm.logger import init_logger

from vllm_backend_models.blocks.linear import Linear
from vllm_backend_models.blocks.mlp import FusedMlp, Mlp
from vllm_backend_models.blocks.routing import Routing
from vllm_backend_models.roles import Binder
from vllm_backend_ops import PerToken, compute_in_loop, ops
from vllm_backend_ops.formats.weight import can_stack, stack, stack_field

logger = init_logger(f"vllm.{__name__}")


class ExpertList(nn.Module):
    """The routed experts of a model that the plugin builds. Each child is one expert's MLP."""

    def __init__(self, count: int, activation: str, routing: Routing) -> None:
        super().__init__()
        self.specs = [Mlp(activation, str(index)) for index in range(count)]
        self.routing = routing

    def bind(self, binder: Binder) -> Callable[..., Tensor]:
        return experts_op([spec.bind(binder, self, summed=False) for spec in self.specs])


@dataclass(frozen=True, slots=True)
class FusedExperts:
    """A router, its experts and any shared expert, with one sum over ranks for them all."""

    router: Linear
    routing: Routing
    experts: Callable[..., Tensor]
    shared: FusedMlp | None
    shared_gate: Linear | None
    chunk_tokens: int
    int8_input: None = None  # The router needs floats, and each expert smooths them in its own way.

    def __call__(self, x: Tensor, residual: Tensor | None, routed: Tensor | None = None) -> Tensor:
        """Returns the mixture of `x` plus the residual. The router reads `routed`, if given."""
        ranks = get_tp_group()
        residual = None if ranks.rank_in_group else residual
        rest: Any = {"residual": PerToken(residual), "routed": PerToken(routed)}
        return ranks.all_reduce(compute_in_loop(self._chunk, x, self.chunk_tokens, **rest))

    def _chunk(self, x: Tensor, residual: Tensor | None, routed: Tensor | None) -> Tensor:
        if self.shared and self.shared_gate:
            gated = ops.gate(self.shared(x, None)[:, None], self.shared_gate(x)[:, None], "sigmoid")
            residual = gated if residual is None else ops.scaled_add(gated, 1.0, residual)
        elif self.shared:
            residual = self.shared(x, residual)
        chosen = self.routing(self.router(x if routed is None else routed))
        return self.experts(x, *chosen, residual)


def experts_op(experts: Sequence[FusedMlp]) -> Callable[..., Tensor]:
    """Returns a function of x, the chosen experts' ids and weights, and a residual."""
    linears = [each.up for each in experts], [each.down for each in experts]
    weights: Any = [[linear.weight for linear in role] for role in linears]
    if not all(map(can_stack, weights)):
        logger.info_once("A layer's experts are not all quantized alike, so they run in turn.")
        return partial(in_turn, experts)
    gate_up, down = ((role[0].format, stack(role)) for role in weights)
    biases = (stack_field([linear.bias for linear in role]) for role in linears)
    arguments: Any = *gate_up, *down, experts[0].activation, *biases
    op: Callable[..., Tensor] = ops.stacked_experts
    return lambda x, ids, choices, residual: op(x, ids, choices, *arguments, residual)


def in_turn(
    experts: Sequence[Callable[..., Tensor]],
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    residual: Tensor | None,
) -> Tensor:
    """Runs the chosen experts one after another, for those that the stacked op cannot take."""
    y = torch.zeros_like(x) if residual is None else residual.clone()
    for expert in ids.unique().tolist():
        tokens, choices = torch.where(ids == expert)
        y[tokens] += experts[expert](x[tokens], None) * weights[tokens, choices, None]
    return y
