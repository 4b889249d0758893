"""Multi-head latent attention, on its compressed cache.

The cache is [blocks, 1, block size, width]. All heads share a token's row as their key, and its
first `latent_size` elements as their value.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from vllm_backend_ops.op import nothing, op


@op(outputs=nothing, mutates=("kv_cache",))
def latent_cache_write(x: Tensor, kv_cache: Tensor, slots: Tensor) -> None:
    """Stores each row of `x` in its int64 slot; -1 skips it."""
    kept, block_size = slots >= 0, kv_cache.shape[2]
    kv_cache[slots[kept] // block_size, 0, slots[kept] % block_size] = x[kept].to(kv_cache.dtype)


def _output(query: Tensor, kv_cache: Tensor, latent_size: int, *_: Any) -> Tensor:
    heads = query.shape[-1] // max(kv_cache.shape[-1], 1)
    return query.new_empty(query.shape[0], heads * max(latent_size, 0))


@op(outputs=_output)
def latent_attention(
    query: Tensor,
    kv_cache: Tensor,
    latent_size: int,
    block_table: Tensor,
    query_starts: Tensor,
    seq_lens: Tensor,
    scale: float,
) -> Tensor:
    """Causal attention from [tokens, heads * width] to [tokens, heads * `latent_size`].

    The sequences, and the rounding that is allowed, are as in `paged_attention`.
    """
    _, _, block_size, width = kv_cache.shape
    heads = query.float().unflatten(-1, (-1, width))
    output = heads.new_empty(*heads.shape[:2], latent_size)
    for i, (begin, end) in enumerate(pairwise(query_starts.tolist())):
        length = int(seq_lens[i])
        blocks = block_table[i, : -(-length // block_size)]
        rows = kv_cache.index_select(0, blocks).flatten(0, 2)[:length].float()
        positions = torch.arange(length, device=query.device)
        hidden = positions > positions[length - (end - begin) :, None, None]
        scores = (heads[begin:end] @ rows.T * scale).masked_fill(hidden, -torch.inf)
        output[begin:end] = scores.softmax(dim=-1) @ rows[:, :latent_size]
    return output.flatten(1).to(query.dtype)
