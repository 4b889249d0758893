"""The spec of a mixture of experts, whether vLLM or the plugin has built its modules."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from vllm_backend_models.blocks.experts import ExpertList, FusedExperts
from vllm_backend_models.blocks.linear import replicated_linear
from vllm_backend_models.blocks.mlp import Mlp
from vllm_backend_models.blocks.routing import Routing
from vllm_backend_models.layers.experts import LinearExperts
from vllm_backend_models.layers.routers import Router
from vllm_backend_models.roles import Binder, NotExpressibleError


@dataclass(frozen=True)
class Experts:
    """Names the modules of a mixture. They give its sizes, its activation and its routing."""

    path: str = "mlp.experts"
    router: str = "mlp.gate"
    shared: Mlp | None = None
    """An MLP that every token goes through, beside its chosen experts."""
    shared_gate: str | None = None
    """A linear with one output, whose sigmoid scales the shared expert's result."""

    def bind(
        self, binder: Binder, layer: nn.Module, routing: Routing | None = None
    ) -> FusedExperts:
        """Binds the block. `routing` is for a model that routes in a function of its own."""
        experts: Any = binder.claim(layer, self.path)
        if isinstance(experts, ExpertList):
            routing, mix = experts.routing, experts.bind(binder)
        else:
            routing, mix = routing or _routing_of(experts), _mix_of(experts.routed_experts)
        return FusedExperts(
            replicated_linear(binder.claim(layer, self.router)),
            routing,
            mix,
            self.shared.bind(binder, layer, summed=False) if self.shared else None,
            replicated_linear(binder.claim(layer, self.shared_gate)) if self.shared_gate else None,
            binder.mlp_chunk_tokens,
        )


def _routing_of(runner: Any) -> Routing:
    if not isinstance(runner.router, Router):
        raise NotExpressibleError(f"it routes by {type(runner.router).__name__}")
    return runner.router.routing(runner.routed_scaling_factor)


def _mix_of(experts: Any) -> Any:
    if not isinstance(experts.quant_method, LinearExperts) or experts.apply_router_weight_on_input:
        raise NotExpressibleError("its experts are not the plugin's")
    return experts.quant_method.mix
