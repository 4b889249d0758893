"""Writes the paged cache, float or int8, after any norm and rotary."""

from typing import Any

import torch
from torch import Tensor

from vllm_backend_ops.backends.triton import launching
from vllm_backend_ops.backends.triton.cache_kernels import cache_write_kernel
from vllm_backend_ops.backends.triton.launching import cdiv, next_power_of_2, require, row_stride
from vllm_backend_ops.contracts.int8_cache import SCALE_BYTES

_TILE_VALUES = 1024
_NO_ROTARY = dict.fromkeys(["positions", "cos_sin", "query_norm", "key_norm", "eps"]) | {
    "cos_sin_stride": 0, "last_position": 0, "PAIRS": 0, "INTERLEAVED": False, "NORM_AFTER": False,
}  # fmt: skip


def cache_layout(kv_cache: Tensor) -> dict[str, Any]:
    """Checks a cache, and returns the arguments that describe it to a kernel."""
    require("kv_cache", kv_cache, None, None, None, None)
    _, _, block_size, width = kv_cache.shape
    if kv_cache.numel() and (block_size % 16 or kv_cache.stride(2) != width):
        raise ValueError("kv_cache must have contiguous blocks of a multiple of 16 tokens")
    size = (width - SCALE_BYTES * (kv_cache.dtype == torch.int8)) // 2
    return {
        "cache": kv_cache,
        "block_stride": kv_cache.stride(0),
        "head_stride": kv_cache.stride(1),
        "BLOCK_SIZE": block_size,
        "SIZE": size,
        "PADDED": max(next_power_of_2(size), 16),
        "STAGES": (size & -size).bit_length() - 1,
    }


def _write(
    query: Tensor | None,
    key: Tensor | None,
    value: Tensor | None,
    kv_cache: Tensor,
    slots: Tensor,
    rotary: dict[str, Any],
) -> Any:
    if (key is None) != (value is None):
        raise ValueError("key and value must be given together")
    arguments = cache_layout(kv_cache)
    size, kv_heads = arguments["SIZE"], 0 if key is None else kv_cache.shape[1]
    tokens = len(slots if query is None else query)
    query_heads = 0 if query is None else query.shape[1:].numel() // size
    require("slots", None if key is None else slots, tokens)
    for name, x in (("query", query), ("key", key), ("value", value)):
        heads = query_heads if name == "query" else kv_heads
        flat = x is None or x.ndim == 2
        require(name, x, tokens, *([heads * size] if flat else [heads, size]))
        head_stride = size if x is None or flat else x.stride(1)
        arguments |= {name: x, f"{name}_stride": row_stride(x), f"{name}_head_stride": head_stride}
    out = None if query is None else query.new_empty(tokens, query_heads * size)
    together = cdiv(_TILE_VALUES, arguments["PADDED"])
    launching.launch(
        cache_write_kernel, (tokens, cdiv(query_heads, together) + cdiv(kv_heads, together)),
        **arguments, **rotary, slots=slots, capacity=len(kv_cache) * kv_cache.shape[2], out=out,
        QUERY_HEADS=query_heads, KV_HEADS=kv_heads, HEADS=together,
    )  # fmt: skip
    return out


def cache_write(key: Tensor, value: Tensor, kv_cache: Tensor, slots: Tensor) -> None:
    _write(None, key, value, kv_cache, slots, _NO_ROTARY)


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
    size = cache_layout(kv_cache)["SIZE"]
    require("positions", positions, len(query))
    require("cos_sin", cos_sin, None, None)
    require("query_norm", query_norm, size)
    require("key_norm", key_norm, size)
    if cos_sin.shape[1] % 2 or cos_sin.shape[1] > size or not len(cos_sin):
        raise ValueError(f"cos_sin must have rows of an even width, and at most {size}")
    rotary = {
        "positions": positions, "last_position": len(cos_sin) - 1,
        "cos_sin": cos_sin, "cos_sin_stride": cos_sin.stride(0),
        "query_norm": query_norm, "key_norm": key_norm, "eps": float(norm_eps),
        "PAIRS": cos_sin.shape[1] // 2, "INTERLEAVED": interleaved, "NORM_AFTER": norm_after_rotary,
    }  # fmt: skip
    return _write(query, key, value, kv_cache, slots, rotary)


int8_cache_write, rotary_int8_cache_write = cache_write, rotary_cache_write
