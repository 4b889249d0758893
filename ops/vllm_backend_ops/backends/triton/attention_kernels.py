# mypy: allow-untyped-defs, allow-incomplete-defs
"""Attention over spans of keys, which begin at fixed positions.

Each span gives a row a part: its largest score, the sum of its weights, and its weighted values.
The parts are merged in order, and one that the row cannot see changes no bit. So a row gets the
same result whether one program takes all its spans or each has its own, and in any tile.
"""

import triton
import triton.language as tl

from vllm_backend_ops.backends.triton.primitives import float_dot, load_floats, rotate

# The largest score of an empty part. It is finite, so that two of them have a difference.
_NO_SCORE = tl.constexpr(-1e30)


@triton.jit
def _empty_part(ROWS: tl.constexpr, PADDED: tl.constexpr):
    largest = tl.full((ROWS,), _NO_SCORE, tl.float32)
    return largest, tl.full((ROWS,), 0, tl.float32), tl.full((ROWS, PADDED), 0, tl.float32)


@triton.jit
def _merge(part, other):
    largest = tl.maximum(part[0], other[0])
    share, other_share = tl.exp(part[0] - largest), tl.exp(other[0] - largest)
    total = part[1] * share + other[1] * other_share
    return largest, total, part[2] * share[:, None] + other[2] * other_share[:, None]


@triton.jit
def _finish(part, sinks, heads, places, inside, STAGES: tl.constexpr):
    largest, total, values = part
    if sinks is not None:
        total += tl.exp(tl.load(sinks + heads) - largest)
    values *= tl.where(total == 0, 0, 1 / total)[:, None]
    tl.store(places, rotate(values, STAGES), inside)


@triton.jit
def _find_sequence(query_starts, sequences, tile, GROUP: tl.constexpr, ROWS: tl.constexpr):
    """Sequence i's tiles begin at query_starts[i] * GROUP // ROWS + i, which leaves it enough."""
    low, high = tl.full((), 0, tl.int32), sequences
    while high - low > 1:
        middle = (low + high) // 2
        is_before = tl.load(query_starts + middle) * GROUP // ROWS + middle <= tile
        low, high = tl.where(is_before, middle, low), tl.where(is_before, high, middle)
    return low


@triton.jit
def _load_keys(
    cache, block_stride, blocks, keys, first, end,
    BLOCK_SIZE: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    """Returns [PADDED, keys] keys and [keys, PADDED] values, and any scales of each.

    Outside `first` to `end` the values are zeros, and the keys are arbitrary.
    """
    dims, within = tl.arange(0, PADDED), keys % BLOCK_SIZE
    # Keys are adjacent in memory, so their mask changes only every 16, which keeps the loads wide.
    is_near = (keys // 16 >= first // 16) & (keys // 16 * 16 < end)
    is_key = (keys >= first) & (keys < end)
    pages = cache + tl.load(blocks + keys // BLOCK_SIZE, is_near, 0).to(tl.int64) * block_stride
    at = (pages + within)[None, :] + dims[:, None] * BLOCK_SIZE
    key = tl.load(at, is_near[None, :] & (dims < SIZE)[:, None], 0)
    at = (pages + (BLOCK_SIZE + within) * SIZE)[:, None] + dims[None, :]
    value = tl.load(at, is_key[:, None] & (dims < SIZE)[None, :], 0)
    key_scales, value_scales = 1.0, 1.0
    if cache.dtype.element_ty == tl.int8:
        scales = (pages + 2 * SIZE * BLOCK_SIZE).to(tl.pointer_type(tl.float32)) + within
        key_scales = tl.load(scales, is_key, 0)[None, :]
        value_scales = tl.load(scales + BLOCK_SIZE, is_key, 0)[None, :]
        key, value = key.to(tl.float32).to(tl.bfloat16), value.to(tl.float32).to(tl.bfloat16)
    return key, value, key_scales, value_scales


@triton.jit(do_not_specialize=["sequences", "table_stride", "spans"])
def attention_kernel(
    query, query_stride, cache, block_stride, head_stride, block_table, table_stride,
    query_starts, seq_lens, sequences, scale, window, soft_cap, sinks, slopes, prefix_lens,
    lookaheads, out, parts, totals, span_ranges, spans,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, STAGES: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    """A tile's rows are the GROUP heads that share a key head, for some tokens of one sequence.

    With `parts`, the programs of the grid's last axis share the spans, and store their parts.
    """
    tile, kv_head = tl.program_id(0), tl.program_id(1)
    sequence = _find_sequence(query_starts, sequences, tile, GROUP, ROWS)
    begin = tl.load(query_starts + sequence)
    count, length = tl.load(query_starts + sequence + 1) - begin, tl.load(seq_lens + sequence)
    first_row = (tile - begin * GROUP // ROWS - sequence) * ROWS
    if first_row >= count * GROUP:
        return
    rows, dims = first_row + tl.arange(0, ROWS), tl.arange(0, PADDED)[None, :]
    is_row = rows < count * GROUP
    inside = is_row[:, None] & (dims < SIZE)
    rows = tl.minimum(rows, count * GROUP - 1)
    tokens, heads = (begin + rows // GROUP).to(tl.int64), kv_head * GROUP + rows % GROUP

    # Each row sees the keys from its `firsts` up to its `ends`.
    positions = length - count + rows // GROUP
    firsts, ends = tl.full((ROWS,), 0, tl.int32), positions + 1
    if window is not None:
        firsts = tl.maximum(ends - window, 0)
    if lookaheads is not None:
        ends += tl.load(lookaheads + tokens)
    if prefix_lens is not None:
        ends = tl.maximum(ends, tl.load(prefix_lens + sequence))
    ends = tl.minimum(tl.maximum(ends, 0), tl.minimum(length, spans * SPAN))
    first, end = tl.min(firsts), tl.max(ends)
    first_span, end_span = first // SPAN, (end + SPAN - 1) // SPAN

    queries = load_floats(query, (tokens * query_stride + heads * SIZE)[:, None] + dims, inside)
    queries = rotate(queries, STAGES)
    cache += kv_head.to(tl.int64) * head_stride
    blocks, places = block_table + sequence.to(tl.int64) * table_stride, tokens * HEADS + heads
    merged = _empty_part(ROWS, PADDED)
    for span in range(first_span + tl.program_id(2), end_span, tl.num_programs(2)):
        largest, total, values = _empty_part(ROWS, PADDED)
        first_step = tl.maximum(first, span * SPAN) // KEYS
        for step in range(first_step, (tl.minimum(end, span * SPAN + SPAN) + KEYS - 1) // KEYS):
            keys = step * KEYS + tl.arange(0, KEYS)
            key, value, key_scales, value_scales = _load_keys(
                cache, block_stride, blocks, keys, first, end, BLOCK_SIZE, SIZE, PADDED
            )
            scores = float_dot(queries, key, tl.full((ROWS, KEYS), 0, tl.float32))
            scores *= scale * key_scales
            if soft_cap is not None:
                scores = soft_cap * (1 - 2 / (1 + tl.exp(scores * (2 / soft_cap))))
            if slopes is not None:
                scores -= tl.load(slopes + heads)[:, None] * (positions[:, None] - keys[None, :])
            seen = (keys[None, :] >= firsts[:, None]) & (keys[None, :] < ends[:, None])
            scores = tl.where(seen, scores, float("-inf"))
            before, largest = largest, tl.maximum(largest, tl.max(scores, axis=1))
            share, weights = tl.exp(before - largest), tl.exp(scores - largest[:, None])
            total = total * share + tl.sum(weights, axis=1)
            values = float_dot(weights * value_scales, value, values * share[:, None])
        if parts is None:
            merged = _merge(merged, (largest, total, values))
        else:
            at = places * spans + span
            tl.store(totals + 2 * at, largest, is_row)
            tl.store(totals + 2 * at + 1, total, is_row)
            tl.store(parts + at[:, None] * SIZE + dims, values, inside)
    if parts is None:
        _finish(merged, sinks, heads, out + places[:, None] * SIZE + dims, inside, STAGES)
    elif tl.program_id(2) == 0:
        tl.store(span_ranges + 2 * places, first_span, is_row)
        tl.store(span_ranges + 2 * places + 1, end_span, is_row)


@triton.jit(do_not_specialize=["sequences", "spans"])
def merge_kernel(
    parts, totals, span_ranges, spans, query_starts, sequences, sinks, out,
    HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, STAGES: tl.constexpr,
    ROWS: tl.constexpr,
):  # fmt: skip
    places = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    is_row, dims = places < tl.load(query_starts + sequences) * HEADS, tl.arange(0, PADDED)[None, :]
    firsts = tl.load(span_ranges + 2 * places, is_row, spans)
    ends = tl.load(span_ranges + 2 * places + 1, is_row, 0)
    merged = _empty_part(ROWS, PADDED)
    for span in tl.range(tl.min(firsts), tl.max(ends), num_stages=4):
        at, stored = places * spans + span, (span >= firsts) & (span < ends)
        largest = tl.load(totals + 2 * at, stored, _NO_SCORE)
        total = tl.load(totals + 2 * at + 1, stored, 0)
        values = tl.load(parts + at[:, None] * SIZE + dims, stored[:, None] & (dims < SIZE), 0)
        merged = _merge(merged, (largest, total, values))
    inside = is_row[:, None] & (dims < SIZE)
    _finish(merged, sinks, places % HEADS, out + places[:, None] * SIZE + dims, inside, STAGES)
