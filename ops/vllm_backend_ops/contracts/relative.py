"""An encoder's attention with a learned bias for each distance, as in MPNet and T5."""

from itertools import pairwise

import torch
from torch import Tensor

from vllm_backend_ops.contracts.cache import keys_and_values
from vllm_backend_ops.op import like_first, op


@op(outputs=like_first)
def relative_attention(
    query: Tensor,
    kv_cache: Tensor,
    block_table: Tensor,
    query_starts: Tensor,
    seq_lens: Tensor,
    scale: float,
    biases: Tensor,
) -> Tensor:
    """`paged_attention` in which each token sees its whole sequence, and scores have biases.

    `biases` is float32 [heads, 2 * reach + 1]. Column `reach + d` is added to the scaled score of
    the key that lies d tokens after the query. No sequence has over `reach + 1` tokens.
    """
    _, kv_heads, block_size, width = kv_cache.shape
    heads = query.float().unflatten(-1, (-1, width // 2))
    output = torch.empty_like(heads)
    for i, (begin, end) in enumerate(pairwise(query_starts.tolist())):
        length = int(seq_lens[i])
        blocks = block_table[i, : -(-length // block_size)]
        keys, values = (
            cached[blocks]
            .flatten(0, 1)[:length]
            .float()
            .repeat_interleave(len(biases) // kv_heads, 1)
            for cached in keys_and_values(kv_cache)
        )
        positions = torch.arange(length, device=query.device)
        columns = biases.shape[1] // 2 + positions - positions[length - (end - begin) :, None]
        scores = torch.einsum("qhd,khd->hqk", heads[begin:end], keys) * scale + biases[:, columns]
        output[begin:end] = torch.einsum("hqk,khd->qhd", scores.softmax(dim=-1), values)
    return output.flatten(-2).to(query.dtype)
