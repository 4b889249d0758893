# mypy: allow-untyped-defs, allow-incomplete-defs
"""A program routes one token. It holds the experts' scores as [groups, experts of a group]."""

import triton
import triton.language as tl

from vllm_backend_ops.backends.triton.primitives import load_floats


@triton.jit
def _in_best_groups(worths, is_expert, top_groups, SUMS_TWO: tl.constexpr):
    worth = tl.max(worths, axis=1, keep_dims=True)
    if SUMS_TWO:
        is_best = is_expert & (worths == worth)
        second = tl.max(tl.where(is_best, float("-inf"), worths), axis=1, keep_dims=True)
        worth += tl.where(tl.sum(is_best.to(tl.int32), axis=1, keep_dims=True) > 1, worth, second)
    group = tl.arange(0, worths.shape[0])[:, None]
    others, other_group = tl.trans(worth), tl.trans(group)
    beaten = (others > worth) | ((others == worth) & (other_group < group))
    return tl.sum(beaten.to(tl.int32), axis=1, keep_dims=True) < top_groups


@triton.jit
def route_kernel(
    logits, logits_stride, bias, scales, expert_ids, weights, top_k, top_groups,
    SCORING: tl.constexpr, RENORMALIZE: tl.constexpr, GROUPS: tl.constexpr, SIZE: tl.constexpr,
    PADDED_GROUPS: tl.constexpr, PADDED_SIZE: tl.constexpr,
):  # fmt: skip
    """SCORING is softmax or sigmoid, or "logits" to choose by those and weigh by their softmax."""
    token = tl.program_id(0).to(tl.int64)
    group, within = tl.arange(0, PADDED_GROUPS)[:, None], tl.arange(0, PADDED_SIZE)[None, :]
    experts, is_expert = group * SIZE + within, (group < GROUPS) & (within < SIZE)
    row = tl.load(logits + token * logits_stride + experts, is_expert, 0).to(tl.float32)
    row = tl.where(is_expert, row, float("-inf"))
    if SCORING == "sigmoid":
        scores = tl.sigmoid(row)
    else:
        scores = tl.exp(row - tl.max(row))
        scores /= tl.sum(scores)

    worths = row if SCORING == "logits" else scores
    if bias is not None:
        worths += load_floats(bias, experts, is_expert)
    # NaN comes first, as in a sort, so that a token always gets real experts.
    worths = tl.where(is_expert, tl.where(worths == worths, worths, float("inf")), float("-inf"))
    if GROUPS > 1:
        allowed = _in_best_groups(worths, is_expert, top_groups, bias is not None and SIZE > 1)
        worths = tl.where(allowed, worths, float("-inf"))
    ranks = tl.full(experts.shape, -1, tl.int32)
    for rank in range(top_k):
        is_best = is_expert & (ranks < 0) & (worths == tl.max(worths))
        is_chosen = is_expert & (experts == tl.min(tl.where(is_best, experts, GROUPS * SIZE)))
        ranks, worths = tl.where(is_chosen, rank, ranks), tl.where(is_chosen, float("-inf"), worths)

    if RENORMALIZE:
        scores /= tl.sum(tl.where(ranks >= 0, scores, 0)) + 1e-20
    if scales is not None:
        scores *= load_floats(scales, experts, is_expert)
    tl.store(expert_ids + token * top_k + ranks, experts, ranks >= 0)
    tl.store(weights + token * top_k + ranks, scores, ranks >= 0)
