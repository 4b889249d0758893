"""Attention over the paged KV cache."""

from itertools import pairwise

import torch
from torch import Tensor

from vllm_backend_ops.contracts.cache import read_sequence
from vllm_backend_ops.op import like_first, op


@op(outputs=like_first)
def paged_attention(
    query: Tensor,
    kv_cache: Tensor,
    block_table: Tensor,
    query_starts: Tensor,
    seq_lens: Tensor,
    scale: float,
    window: int = 0,
    soft_cap: float = 0.0,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    prefix_lens: Tensor | None = None,
) -> Tensor:
    """Causal attention of `query` [tokens, heads * head size] over the cache.

    Sequence i has `seq_lens[i]` tokens, all in the cache, in the blocks `block_table[i]`. Its
    last ones are the queries from `query_starts[i]` up to `query_starts[i + 1]`. These three are
    int32. A token sees itself and the `window - 1` before it, or all of them if `window` is 0.
    Scores are capped to ±`soft_cap` by tanh unless that is 0. `sinks` and `alibi_slopes` are
    float32, one for each head; a sink is a score that joins the softmax and has no value.

    Every query of sequence i also sees its first `prefix_lens[i]` tokens (int32), which goes with
    neither a window nor ALiBi. If that is all of them, the queries may be any number of other
    tokens, as in cross-attention. A query that sees nothing gets zeros.

    Sums are in float32. If the cache is bfloat16, a kernel may round the queries and the softmax's
    weights to bfloat16, as transformers does.
    """
    heads = query.float().unflatten(-1, (-1, kv_cache.shape[3] // 2))
    output = torch.empty_like(heads)
    for i, (begin, end) in enumerate(pairwise(query_starts.tolist())):
        length = int(seq_lens[i])
        keys, values = read_sequence(kv_cache, block_table[i], length, heads.shape[1])
        positions = torch.arange(length, device=query.device)
        distance = torch.arange(length - (end - begin), length).to(positions)[:, None] - positions
        hidden = (distance < 0) | (distance >= (window or length))
        if prefix_lens is not None:
            hidden &= positions >= prefix_lens[i]

        scores = torch.einsum("qhd,khd->hqk", heads[begin:end], keys) * scale
        if soft_cap:
            scores = soft_cap * torch.tanh(scores / soft_cap)
        if alibi_slopes is not None:
            scores -= alibi_slopes[:, None, None] * distance
        scores.masked_fill_(hidden, -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand(-1, end - begin, 1)], dim=-1)
        weights = scores.softmax(dim=-1)[..., :length]
        output[begin:end] = torch.einsum("hqk,khd->qhd", weights, values)
    return output.flatten(-2).to(query.dtype)
