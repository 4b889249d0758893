"""Bidirectional attention, as in an encoder, computed on a temporary paged cache."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from vllm_backend_models.batch import Pages
from vllm_backend_models.mixers.attention import Scoring
from vllm_backend_ops import ops

_BLOCK_SIZE = 32


def lay_out(query_starts: Tensor, key_starts: Tensor) -> tuple[Pages, int]:
    """Lays packed sequences out in a temporary cache. Returns its pages and its block count."""
    starts = key_starts.long()
    lengths = starts.diff()
    blocks = -(-lengths // _BLOCK_SIZE)
    first_blocks = blocks.cumsum(0) - blocks
    offsets = (first_blocks * _BLOCK_SIZE - starts[:-1]).repeat_interleave(lengths)
    slots = offsets + torch.arange(len(offsets)).to(offsets)
    table = (first_blocks[:, None] + torch.arange(int(blocks.max())).to(blocks)).int()
    longest = int(query_starts.diff().max())
    return Pages(slots, table, query_starts.int(), lengths.int(), longest), int(blocks.sum())


def empty_cache(like: Tensor, blocks: int, heads: int, head_size: int) -> Tensor:
    return like.new_empty(blocks, heads, _BLOCK_SIZE, 2 * head_size)


def looking_ahead(pages: Pages, window: int) -> Pages:
    """Lets each token see as far ahead as its `window` lets it see back."""
    ends = pages.query_start_loc[1:].repeat_interleave(pages.seq_lens)
    lookaheads = (ends - 1 - torch.arange(len(ends)).to(ends)).clamp(max=window - 1)
    return replace(pages, mm_prefix_range_tensor=lookaheads)


def _write(query: Tensor, key: Tensor, value: Tensor, cache: Tensor, slots: Tensor) -> Tensor:
    ops.cache_write(key, value, cache, slots)
    return query.flatten(1)


def attend_to_all(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_starts: Tensor,
    key_starts: Tensor,
    scale: float,
    window: int = 0,
    write: Callable[..., Tensor] = _write,
) -> Tensor:
    """Attends from [tokens, heads, head size] to [tokens, heads * head size].

    `write` fills the cache and returns the queries. It may rotate both.
    """
    pages, blocks = lay_out(query_starts.to(key.device), key_starts.to(key.device))
    cache = empty_cache(key, blocks, *key.shape[1:])
    query = write(query, key, value, cache, pages.slot_mapping)
    pages = looking_ahead(pages, window) if window else pages
    scoring = Scoring(scale, window, 0, None, None)
    return scoring.attend(query, cache, pages, pages.seq_lens)
