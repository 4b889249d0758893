"""The feed-forward block that sends each token through a few experts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.distributed import get_tp_group
from vllm.logger import init_logger

from vllm_backend_models.blocks.linear import Linear, replicated_linear
from vllm_backend_models.blocks.mlp import FusedMlp, Mlp
from vllm_backend_models.blocks.routing import Routing
from vllm_backend_models.roles import Binder
from vllm_backend_ops import PerToken, compute_in_loop, ops
from vllm_backend_ops.formats.weight import can_stack, stack, stack_field

logger = init_logger(f"vllm.{__name__}")


@dataclass(frozen=True)
class Experts:
    """Describes the experts of a family that the plugin builds."""

    activation: str
    count: int
    top_k: int
    renormalize: bool
    path: str = "mlp.experts"
    router: str = "mlp.gate"
    shared: Mlp | None = None
    """Every token goes through this too."""

    def __post_init__(self) -> None:
        Mlp(self.activation)  # It refuses an activation that we lack.

    def each(self) -> list[Mlp]:
        return [Mlp(self.activation, f"{self.path}.{index}") for index in range(self.count)]

    def bind(self, binder: Binder, layer: nn.Module) -> "FusedExperts":
        return FusedExperts(
            replicated_linear(binder.claim(layer, self.router)),
            Routing(self.top_k, self.renormalize),
            experts_op([each.bind(binder, layer, summed=False) for each in self.each()]),
            self.shared.bind(binder, layer, summed=False) if self.shared else None,
            None,
            binder.mlp_chunk_tokens,
        )


@dataclass(frozen=True, slots=True)
class FusedExperts:
    """Its parts leave the sum over tensor-parallel ranks to it, so that there is only one."""

    router: Linear
    routing: Routing
    experts: Callable[..., Tensor]
    shared: FusedMlp | None
    shared_gate: Linear | None
    chunk_tokens: int
    int8_input: None = None  # The router needs floats, and each expert smooths them in its own way.

    def __call__(self, x: Tensor, residual: Tensor | None, routed: Tensor | None = None) -> Tensor:
        """The router sees `routed`, if that is given, in the place of `x`."""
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
    """The result takes x, the experts' ids and weights, and a residual."""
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
    y = torch.zeros_like(x) if residual is None else residual.clone()
    for expert in ids.unique().tolist():
        tokens, choices = torch.where(ids == expert)
        y[tokens] += experts[expert](x[tokens], None) * weights[tokens, choices, None]
    return y
