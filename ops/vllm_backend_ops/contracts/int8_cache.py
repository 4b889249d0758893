"""The int8 paged KV cache, with its versions of the cache writes and of attention.

It is [blocks, KV heads, block size, 2 * head size + 8]. Each head of each block holds its keys and
values as a float cache does, and then each key's float32 scale and each value's. Keys have outlier
channels, so heads are stored rotated, in blocks of the largest power of two that divides them.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_backend_ops.contracts.attention import paged_attention
from vllm_backend_ops.contracts.cache import cache_write, keys_and_values, rotary_cache_write
from vllm_backend_ops.contracts.quantize import quantize, rotate
from vllm_backend_ops.op import Op, like_first, nothing, op

SCALE_BYTES = 8


def _head_size(kv_cache: Tensor) -> int:
    return (kv_cache.shape[3] - SCALE_BYTES) // 2


def _data_and_scales(kv_cache: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Returns (int8 data, scales) views for the keys and the values, as `keys_and_values` does."""
    block_size = kv_cache.shape[2]
    data, scales = kv_cache.flatten(2).tensor_split([2 * _head_size(kv_cache) * block_size], dim=2)
    by_side = scales.view(torch.float32).unflatten(2, (2, block_size)).permute(2, 0, 3, 1)
    return list(zip(keys_and_values(data.unflatten(2, (block_size, -1))), by_side, strict=True))


def widened(kv_cache: Tensor) -> Tensor:
    """Dequantizes an int8 cache to a float32 one."""
    size = _head_size(kv_cache)
    floats = kv_cache.new_empty(*kv_cache.shape[:3], 2 * size, dtype=torch.float32)
    for side, (data, scales) in zip(
        keys_and_values(floats), _data_and_scales(kv_cache), strict=True
    ):
        side.copy_(rotate(data * scales[..., None], size & -size))
    return floats


@op(outputs=nothing, mutates=("kv_cache",))
def int8_cache_write(key: Tensor, value: Tensor, kv_cache: Tensor, slots: Tensor) -> None:
    """`cache_write` for an int8 cache. Each head goes through `quantize`."""
    kept, size, (heads, block_size) = slots >= 0, _head_size(kv_cache), kv_cache.shape[1:3]
    where = slots[kept] // block_size, slots[kept] % block_size
    for (data, scales), new in zip(_data_and_scales(kv_cache), (key, value), strict=True):
        values, steps = quantize.reference(new[kept].reshape(-1, size), None, size & -size)
        data[where], scales[where] = values.view(-1, heads, size), steps.view(-1, heads)


@op(outputs=rotary_cache_write.outputs, mutates=("kv_cache",))
def rotary_int8_cache_write(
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
    """`rotary_cache_write` for an int8 cache."""

    def embed(x: Tensor, norm: Tensor | None) -> Tensor:
        no_cache = None, None, kv_cache[..., SCALE_BYTES:], slots, positions, cos_sin
        options = interleaved, norm, None, norm_eps, norm_after_rotary
        return rotary_cache_write.reference(x, *no_cache, *options)

    if (key is None) != (value is None):
        raise ValueError("key and value must be given together")
    if key is not None and value is not None:
        int8_cache_write.reference(embed(key.float(), key_norm), value, kv_cache, slots)
    return embed(query, query_norm)


@op(outputs=like_first)
def int8_paged_attention(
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
    """`paged_attention` on the dequantized keys and values of an int8 cache.

    A kernel may round the softmax's weights to bfloat16, and the queries once they are rotated.
    """
    table = block_table[:, : -(-int(seq_lens.max()) // kv_cache.shape[2]) if len(seq_lens) else 0]
    used, places = table.clamp(0, len(kv_cache) - 1).unique(return_inverse=True)
    options = scale, window, soft_cap, sinks, alibi_slopes, prefix_lens
    cache = widened(kv_cache[used])
    return paged_attention.reference(query, cache, places, query_starts, seq_lens, *options)


class CacheOps(NamedTuple):
    write: Callable[..., None]
    rotary_write: Callable[..., Tensor]
    attend: Op[..., Tensor]


_FLOAT_OPS = CacheOps(cache_write, rotary_cache_write, paged_attention)
_INT8_OPS = CacheOps(int8_cache_write, rotary_int8_cache_write, int8_paged_attention)


def cache_ops(kv_cache: Tensor) -> CacheOps:
    """Returns the write and attention ops for this cache's dtype.

    The int8 ones are separate ops, so that a backend which lacks them falls back to the references.
    """
    return _INT8_OPS if kv_cache.dtype == torch.int8 else _FLOAT_OPS
