"""The routers."""

import torch
from torch import Tensor

from vllm_backend_ops.backends.triton import launching
from vllm_backend_ops.backends.triton.launching import next_power_of_2, require
from vllm_backend_ops.backends.triton.routing_kernels import route_kernel


def _choose(
    logits: Tensor,
    top_k: int,
    renormalize: bool,
    scoring: str,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    scales: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    require("logits", logits, None, None)
    tokens, experts = logits.shape
    require("bias", bias, experts)
    require("scales", scales, experts)
    if not 0 < top_k <= experts:
        raise ValueError(f"top_k must be from 1 to the {experts} experts, not {top_k}")
    if not 0 < top_groups <= groups or experts % groups:
        raise ValueError(f"groups must divide the {experts} experts, and top_groups be 1 to groups")
    expert_ids = logits.new_empty(tokens, top_k, dtype=torch.int32)
    weights = logits.new_empty(tokens, top_k, dtype=torch.float32)
    launching.launch(
        route_kernel, (tokens,), logits=logits, logits_stride=logits.stride(0), bias=bias,
        scales=scales, expert_ids=expert_ids, weights=weights, top_k=top_k, top_groups=top_groups,
        SCORING=scoring, RENORMALIZE=renormalize, GROUPS=groups, SIZE=experts // groups,
        PADDED_GROUPS=next_power_of_2(groups), PADDED_SIZE=next_power_of_2(experts // groups),
        num_warps=1,
    )  # fmt: skip
    return expert_ids, weights


def route(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    return _choose(logits, top_k, renormalize, "logits")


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
    if scoring not in ("softmax", "sigmoid"):
        raise ValueError(f"scoring must be softmax or sigmoid, not {scoring}")
    return _choose(logits, top_k, renormalize, scoring, bias, groups, top_groups, scales)
