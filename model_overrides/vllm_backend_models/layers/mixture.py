"""The spec of a mixture of experts that vLLM has built."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from vllm_backend_models.blocks.experts import FusedExperts
from vllm_backend_models.blocks.linear import replicated_linear
from vllm_backend_models.blocks.mlp import Mlp
from vllm_backend_models.blocks.routing import Routing
from vllm_backend_models.layers.experts import LinearExperts
from vllm_backend_models.layers.routers import Router
from vllm_backend_models.roles import Binder, NotExpressibleError


@dataclass(frozen=True)
class Mixture:
    """The sizes, the activation and the way of routing are read from vLLM's modules."""

    path: str = "mlp.experts"
    router: str = "mlp.gate"
    shared: Mlp | None = None
    """Every token goes through this too."""
    shared_gate: str | None = None
    """The sigmoid of this linear's one output scales the shared expert's."""

    def bind(
        self, binder: Binder, layer: nn.Module, routing: Routing | None = None
    ) -> FusedExperts:
        """`routing` is for a model that routes in a function of its own."""
        runner: Any = binder.claim(layer, self.path)
        held = runner.routed_experts
        if not isinstance(held.quant_method, LinearExperts) or held.apply_router_weight_on_input:
            raise NotExpressibleError("its experts are not the plugin's")
        if not (routing or isinstance(runner.router, Router)):
            raise NotExpressibleError(f"it routes by {type(runner.router).__name__}")
        return FusedExperts(
            replicated_linear(binder.claim(layer, self.router)),
            routing or runner.router.routing(runner.routed_scaling_factor),
            held.quant_method.mix,
            self.shared.bind(binder, layer, summed=False) if self.shared else None,
            replicated_linear(binder.claim(layer, self.shared_gate)) if self.shared_gate else None,
            binder.mlp_chunk_tokens,
        )
