"""Attention over the paged cache, float or int8. The host never reads a sequence's length."""

from typing import Any

import torch
from torch import Tensor

from vllm_backend_ops.backends.triton import launching
from vllm_backend_ops.backends.triton.attention_kernels import attention_kernel, merge_kernel
from vllm_backend_ops.backends.triton.cache import cache_layout
from vllm_backend_ops.backends.triton.launching import cdiv, require, require_dtype

SPAN = 256
"""The keys of a span. It sets the order of the sums, so it is the same for every batch."""
_MOST_PART_BYTES = 1 << 28
_MERGED_ROWS = 8


def _tile(kv_cache: Tensor, padded: int, shared_bytes: int) -> dict[str, int]:
    """Prefills and decodes have one tile, so that they sum alike. Decodes are bound by memory."""
    on_tensor_cores = kv_cache.dtype in (torch.bfloat16, torch.int8)
    rows, value_bytes = (64 if padded <= 256 else 16, 2) if on_tensor_cores else (16, 4)
    keys = min(max(8192 // padded, 16), 64)
    spare = shared_bytes - rows * (padded + keys) * value_bytes
    # Triton 3.8 cannot compile a pipelined load of int8 values for mma.sync.
    most_stages = 1 if kv_cache.dtype == torch.int8 else 3
    return {
        "ROWS": rows,
        "KEYS": keys,
        "num_warps": 4 if on_tensor_cores and padded <= 128 else 8,
        "num_stages": min(max(spare // (2 * keys * padded * value_bytes), 1), most_stages),
    }


def choose_splits(programs: int, spans: int, part_bytes: int, processors: int) -> int:
    """How many programs share a tile's spans: enough to fill the chip, if the parts have room."""
    return 1 if part_bytes > _MOST_PART_BYTES else min(spans, cdiv(2 * processors, programs))


def _attend(
    query: Tensor,
    kv_cache: Tensor,
    block_table: Tensor,
    query_starts: Tensor,
    seq_lens: Tensor,
    scale: float,
    window: int,
    soft_cap: float,
    sinks: Tensor | None,
    slopes: Tensor | None = None,
    prefix_lens: Tensor | None = None,
    lookaheads: Tensor | None = None,
) -> Tensor:
    layout = cache_layout(kv_cache)
    require("query", query, None, None)
    require("seq_lens", seq_lens, None)
    (tokens, width), sequences, kv_heads = query.shape, len(seq_lens), kv_cache.shape[1]
    size, heads = layout["SIZE"], width // layout["SIZE"]
    if width % (size * kv_heads):
        raise ValueError(
            f"query must be a multiple of {kv_heads} heads of {size} wide, not {width}"
        )
    require("block_table", block_table, sequences, None)
    require("query_starts", query_starts, sequences + 1)
    require("sinks", sinks, heads)
    require("alibi_slopes", slopes, heads)
    require("prefix_lens", prefix_lens, sequences)
    require("lookaheads", lookaheads, tokens)
    counts: dict[str, Any] = {"query_starts": query_starts, "seq_lens": seq_lens}
    counts |= {"prefix_lens": prefix_lens, "lookaheads": lookaheads, "block_table": block_table}
    require_dtype(torch.int32, **counts)
    if prefix_lens is not None and (window or slopes is not None):
        raise ValueError("prefix_lens goes with neither a window nor ALiBi")
    out = query.new_empty(query.shape)
    if not (tokens and sequences):
        return out

    chip, group = launching.chip(query.device), heads // kv_heads
    tile = _tile(kv_cache, layout["PADDED"], chip.shared_bytes)
    tiles = tokens * group // tile["ROWS"] + sequences
    spans = max(cdiv(block_table.shape[1] * layout["BLOCK_SIZE"], SPAN), 1)
    splits = choose_splits(tiles * kv_heads, spans, 4 * tokens * width * spans, chip.processors)
    shared: dict[str, Any] = {
        "parts": None, "totals": None, "span_ranges": None, "spans": spans, "sinks": sinks,
        "sequences": sequences, "out": out, "HEADS": heads, "SIZE": size,
        "PADDED": layout["PADDED"], "STAGES": layout["STAGES"] * (kv_cache.dtype == torch.int8),
        # Both kernels merge parts, and must round alike.
        "enable_fp_fusion": False,
    }  # fmt: skip
    if splits > 1:
        shared["parts"] = query.new_empty(tokens * heads, spans, size, dtype=torch.float32)
        shared["totals"] = query.new_empty(tokens * heads, spans, 2, dtype=torch.float32)
        shared["span_ranges"] = seq_lens.new_empty(tokens * heads, 2)
    launching.launch(
        attention_kernel, (tiles, kv_heads, splits), **layout | shared, **counts, **tile,
        query=query, query_stride=query.stride(0), table_stride=block_table.stride(0),
        scale=float(scale), window=window or None, soft_cap=float(soft_cap) or None, slopes=slopes,
        GROUP=group, SPAN=SPAN,
    )  # fmt: skip
    if splits > 1:
        grid = (cdiv(tokens * heads, _MERGED_ROWS),)
        launching.launch(merge_kernel, grid, **shared, query_starts=query_starts, ROWS=_MERGED_ROWS)
    return out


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
    batch = query, kv_cache, block_table, query_starts, seq_lens
    return _attend(*batch, scale, window, soft_cap, sinks, alibi_slopes, prefix_lens)


int8_paged_attention = paged_attention


def span_attention(
    query: Tensor,
    kv_cache: Tensor,
    block_table: Tensor,
    query_starts: Tensor,
    seq_lens: Tensor,
    lookaheads: Tensor,
    scale: float,
    window: int = 0,
    soft_cap: float = 0.0,
    sinks: Tensor | None = None,
) -> Tensor:
    batch = query, kv_cache, block_table, query_starts, seq_lens
    return _attend(*batch, scale, window, soft_cap, sinks, lookaheads=lookaheads)
