"""An encoder's attention with a learned bias for each distance, as in MPNet and T5."""

from itertools import pairwise

import torch
from torch import Tensor

from vllm_backend_ops.contracts.cache import read_sequence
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
    heads = query.float().unflatten(-1, (-1, kv_cache.shape[3] // 2))
    output = torch.empty_like(heads)
    for i, (begin, end) in enumerate(pairwise(query_starts.tolist())):
        length = int(seq_lens[i])
        keys, values = read_sequence(kv_cache, block_table[i], length, heads.shape[1])
        positions = torch.arange(length, device=query.device)
        columns = biases.shape[1] // 2 + positions - positions[length - (end - begin) :, None]
        scores = torch.einsum("qhd,khd->hqk", heads[begin:end], keys) * scale + biases[:, columns]
        output[begin:end] = torch.einsum("hqk,khd->qhd", scores.softmax(dim=-1), values)
    return output.flatten(-2).to(query.dtype)
