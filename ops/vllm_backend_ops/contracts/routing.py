"""Routers, which choose each token's experts and weigh them."""

from typing import Any

import torch
from torch import Tensor

from vllm_backend_ops.op import op


def _choices(logits: Tensor, top_k: int, *_: Any) -> tuple[Tensor, Tensor]:
    shape = logits.shape[0], max(top_k, 0)
    return logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape, dtype=torch.float32)


@op(outputs=_choices)
def route(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    """Returns each token's `top_k` int32 expert ids, best first, and their float32 weights.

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
    """DeepSeek's grouped top-k routing. `scoring` is softmax or sigmoid, applied to the logits.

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
