# mypy: allow-untyped-defs, allow-incomplete-defs
"""A program takes some query heads of one token, or some of its key and value heads."""

import triton
import triton.language as tl

from vllm_backend_ops.backends.triton.primitives import load_floats, narrow, rotate, round_to_int8


@triton.jit
def _embed(
    heads, inside, cos_sin, norm, eps, SIZE: tl.constexpr, PADDED: tl.constexpr,
    PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, NORM_AFTER: tl.constexpr,
):  # fmt: skip
    """Loads the heads that a column of pointers names, and applies their norm and the rotary."""
    dims = tl.arange(0, PADDED)[None, :]
    x = load_floats(heads, dims, inside)
    if cos_sin is not None:
        if INTERLEAVED:
            pair, is_first, partner = dims // 2, dims % 2 == 0, dims ^ 1
        else:
            is_first = dims < PAIRS
            pair = tl.where(is_first, dims, dims - PAIRS)
            partner = tl.where(is_first, dims + PAIRS, pair)
        turns = dims < 2 * PAIRS
        other = load_floats(heads, partner, inside & turns)
        if norm is not None and not NORM_AFTER:
            scale = tl.rsqrt(tl.sum(x * x, axis=1, keep_dims=True) / SIZE + eps)
            x *= scale * load_floats(norm, dims, dims < SIZE)
            other *= scale * load_floats(norm, partner, turns)
        cos, sin = load_floats(cos_sin, pair, turns), load_floats(cos_sin, PAIRS + pair, turns)
        x = tl.where(turns, x * cos + other * tl.where(is_first, -sin, sin), x)
        if norm is not None and NORM_AFTER:
            scale = tl.rsqrt(tl.sum(x * x, axis=1, keep_dims=True) / SIZE + eps)
            x *= scale * load_floats(norm, dims, dims < SIZE)
    return x


@triton.jit
def _store(x, places, inside, scales, is_head, STAGES: tl.constexpr):
    if places.dtype.element_ty == tl.int8:
        x, steps = round_to_int8(rotate(x, STAGES))
        tl.store(scales.to(tl.pointer_type(tl.float32)), steps, is_head)
    tl.store(places, narrow(x, places.dtype.element_ty), inside)


@triton.jit
def cache_write_kernel(
    query, query_stride, query_head_stride, key, key_stride, key_head_stride,
    value, value_stride, value_head_stride, cache, block_stride, head_stride, slots, capacity,
    positions, cos_sin, cos_sin_stride, last_position, query_norm, key_norm, eps, out,
    QUERY_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
    NORM_AFTER: tl.constexpr, STAGES: tl.constexpr, HEADS: tl.constexpr,
):  # fmt: skip
    QUERY_TILES: tl.constexpr = (QUERY_HEADS + HEADS - 1) // HEADS
    token, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    lanes, dims = tl.arange(0, HEADS).to(tl.int64)[:, None], tl.arange(0, PADDED)[None, :]
    if cos_sin is not None:
        position = tl.minimum(tl.maximum(tl.load(positions + token), 0), last_position)
        cos_sin += position * cos_sin_stride
    if query is not None:  # noqa: SIM102, as only this test is made at compile time
        if tile < QUERY_TILES:
            head = tile * HEADS + lanes
            inside = (head < QUERY_HEADS) & (dims < SIZE)
            x = _embed(
                query + token * query_stride + head * query_head_stride, inside,
                cos_sin, query_norm, eps, SIZE, PADDED, PAIRS, INTERLEAVED, NORM_AFTER,
            )  # fmt: skip
            tl.store(out + (token * QUERY_HEADS + head) * SIZE + dims, x, inside)
    if key is not None:
        slot = tl.load(slots + token)
        if (tile >= QUERY_TILES) & (slot >= 0) & (slot < capacity):
            head, within = (tile - QUERY_TILES) * HEADS + lanes, slot % BLOCK_SIZE
            is_head = head < KV_HEADS
            inside = is_head & (dims < SIZE)
            page = cache + slot // BLOCK_SIZE * block_stride + head * head_stride
            scales = page + 2 * SIZE * BLOCK_SIZE + 4 * within
            x = _embed(
                key + token * key_stride + head * key_head_stride, inside,
                cos_sin, key_norm, eps, SIZE, PADDED, PAIRS, INTERLEAVED, NORM_AFTER,
            )  # fmt: skip
            _store(x, page + dims * BLOCK_SIZE + within, inside, scales, is_head, STAGES)
            x = load_floats(value, token * value_stride + head * value_head_stride + dims, inside)
            places = page + (BLOCK_SIZE + within) * SIZE + dims
            _store(x, places, inside, scales + 4 * BLOCK_SIZE, is_head, STAGES)
