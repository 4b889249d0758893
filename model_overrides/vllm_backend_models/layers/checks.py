"""Refuses a built model that has a layer whose only kernels are for GPUs."""

from torch import nn
from vllm.config import ModelConfig
from vllm.model_executor.layers.attention.prefill_prefix_lm_attention import (
    PrefillPrefixLMAttention,
)
from vllm.model_executor.layers.fused_moe.router.custom_routing_router import CustomRoutingRouter
from vllm.model_executor.layers.fused_moe.router.fused_moe_router import FusedMoERouter
from vllm.model_executor.layers.mamba.abstract import MambaBase

from vllm_backend_errors import RefusalError
from vllm_backend_models.layers.routers import Router
from vllm_backend_models.mixers.state import OnOurState


def check_layers(model: nn.Module, model_config: ModelConfig) -> None:
    own_state = "a model runner for GPUs" if hasattr(model, "get_model_state_cls") else None
    if missing := next(filter(None, map(_unsupported_feature, model.modules())), own_state):
        raise RefusalError(
            f"vllm-backend-plugin does not support {model_config.model}, which needs {missing}. "
            "Serve a model from docs/models.md."
        )


def _unsupported_feature(layer: nn.Module) -> str | None:
    if isinstance(layer, MambaBase) and not isinstance(layer, OnOurState):
        return f"the recurrent layer {type(layer).__name__}"
    if isinstance(layer, PrefillPrefixLMAttention):
        return "a prompt whose tokens all see each other"
    if isinstance(layer, Router):
        known = layer.scoring_func in ("softmax", "sigmoid")
        return None if known else f"a router that scores by {layer.scoring_func}"
    if isinstance(layer, FusedMoERouter) and not isinstance(layer, CustomRoutingRouter):
        return f"the router {type(layer).__name__}"
    return None
