"""vLLM's three common routers, on our routing ops, and the linear that gives their logits."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter

from vllm_backend_models.blocks.routing import Routing
from vllm_backend_ops.registry import active_device


class Router:
    def routing(self: Any, scale: float = 1.0) -> Routing:
        """Returns this router's options as a `Routing`, with the weights multiplied by `scale`."""
        scale *= getattr(self, "routed_scaling_factor", 1.0)
        experts = self.global_num_experts
        return Routing(
            self.top_k,
            self.renormalize,
            self.scoring_func,
            getattr(self, "e_score_correction_bias", None),
            getattr(self, "num_expert_group", 1),
            getattr(self, "topk_group", 1),
            None
            if scale == 1
            else torch.full((experts,), scale, dtype=torch.float32, device=active_device()),
        )

    def _compute_routing(
        self, hidden_states: Tensor, router_logits: Tensor, indices_type: Any, **_: Any
    ) -> tuple[Tensor, Tensor]:
        expert_ids, weights = self.routing()(router_logits)
        return weights, expert_ids


class TopKRouter(Router, FusedTopKRouter):
    pass


class BiasedRouter(Router, FusedTopKBiasRouter):
    pass


class GroupedRouter(Router, GroupedTopKRouter):
    pass


def keep_routers_in_float32(config: Any) -> None:
    """Has the routers neither rounded nor quantized: a small error changes which experts run."""
    config.float32_routers = True


def has_float32_routers(config: Any) -> bool:
    return getattr(config, "float32_routers", False)


class RouterLinear(GateLinear):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if has_float32_routers(get_current_vllm_config().model_config.hf_text_config):
            kwargs |= {"params_dtype": torch.float32, "quant_config": None}
        super().__init__(*args, **kwargs)
