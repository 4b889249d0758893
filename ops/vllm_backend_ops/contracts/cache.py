"""The paged KV cache, and the ops that write it.

The cache is [blocks, KV heads, block size, 2 * head size], as vLLM allocates it, and the block
size is a multiple of 16. The memory of each head of each block holds its keys as
[head size, block size], and then its values as [block size, head size]. Slot s is token
s % block size of block s // block size.

These ops take queries, keys and values as [tokens, heads * head size], or as [tokens, heads,
head size], in which the heads need not be adjacent.
"""

import torch
from torch import Tensor

from vllm_backend_ops.contracts.heads import flat_heads
from vllm_backend_ops.contracts.norm import rms_normalize
from vllm_backend_ops.op import nothing, op


def keys_and_values(kv_cache: Tensor) -> tuple[Tensor, Tensor]:
    """Returns views of the keys and the values, each [blocks, block size, KV heads, head size]."""
    blocks, heads, block_size, width = kv_cache.shape
    keys, values = kv_cache.view(blocks, heads, 2, block_size * width // 2).unbind(2)
    return (
        keys.view(blocks, heads, width // 2, block_size).permute(0, 3, 1, 2),
        values.view(blocks, heads, block_size, width // 2).permute(0, 2, 1, 3),
    )


def read_sequence(kv_cache: Tensor, blocks: Tensor, length: int, heads: int) -> list[Tensor]:
    """Returns a sequence's keys and values in float32, each [length, query heads, head size]."""
    _, kv_heads, block_size, _ = kv_cache.shape
    used = blocks[: -(-length // block_size)]
    both = (x.index_select(0, used).flatten(0, 1)[:length] for x in keys_and_values(kv_cache))
    return [each.float().repeat_interleave(heads // kv_heads, dim=1) for each in both]


@op(outputs=nothing, mutates=("kv_cache",))
def cache_write(key: Tensor, value: Tensor, kv_cache: Tensor, slots: Tensor) -> None:
    """Stores each token's key and value in its int64 slot; -1 skips it."""
    kept = slots >= 0
    block_size = kv_cache.shape[2]
    where = slots[kept] // block_size, slots[kept] % block_size
    for cached, new in zip(keys_and_values(kv_cache), (key, value), strict=True):
        cached[where] = new[kept].flatten(1).unflatten(-1, cached.shape[2:]).to(cached.dtype)


def _rotary(heads: Tensor, cos_sin: Tensor, interleaved: bool) -> Tensor:
    cos, sin = cos_sin[:, None].chunk(2, dim=-1)
    pairs = torch.arange(cos.shape[-1], device=heads.device)
    first, second = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    rotated = heads.clone()
    rotated[..., first] = heads[..., first] * cos - heads[..., second] * sin
    rotated[..., second] = heads[..., second] * cos + heads[..., first] * sin
    return rotated


@op(outputs=flat_heads, mutates=("kv_cache",))
def rotary_cache_write(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    kv_cache: Tensor,
    slots: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    interleaved: bool = False,
    query_norm: Tensor | None = None,
    key_norm: Tensor | None = None,
    norm_eps: float = 0.0,
    norm_after_rotary: bool = False,
) -> Tensor:
    """Applies rotary embedding, caches the keys and values, and returns the rotated queries.

    `positions` and `slots` are int64. The result is [tokens, heads * head size].

    Row p of the float32 `cos_sin` holds position p's cosines and then its sines. Its width is
    how much of each head is rotated: in pairs of neighbours if `interleaved`, else of halves.
    `query_norm` and `key_norm` [head size] are the weights of an RMSNorm of each head. A layer
    that reads another's cache passes no key and value.
    """

    def embed(x: Tensor, norm: Tensor | None) -> Tensor:
        heads = x.float().flatten(1).unflatten(-1, (-1, kv_cache.shape[-1] // 2))
        if norm is not None and not norm_after_rotary:
            heads = rms_normalize(heads, norm, norm_eps)
        heads = _rotary(heads, cos_sin.index_select(0, positions), interleaved)
        if norm is not None and norm_after_rotary:
            heads = rms_normalize(heads, norm, norm_eps)
        return heads.flatten(-2)

    if (key is None) != (value is None):
        raise ValueError("key and value must be given together")
    if key is not None and value is not None:
        cache_write.reference(embed(key, key_norm), value, kv_cache, slots)
    return embed(query, query_norm).to(query.dtype)
