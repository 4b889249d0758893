"""A program takes some columns of one sequence through all its tokens."""

import triton
import triton.language as tl

from vllm_backend_ops.backends.triton.primitives import load_floats
from vllm_backend_ops.backends.triton.row_kernels import activate


@triton.jit
def _sequence(slots, query_starts, seq_lens):
    """Its slot, its first token and the one after its last, and whether it has a past."""
    index = tl.program_id(0)
    begin, end = tl.load(query_starts + index), tl.load(query_starts + index + 1)
    has_past = tl.load(seq_lens + index) > end - begin
    return tl.load(slots + index).to(tl.int64), begin.to(tl.int64), end.to(tl.int64), has_past


@triton.jit
def _inputs(x, x_stride, state, tap_stride, tokens, cols, inside, has_past, TAPS: tl.constexpr):
    """Loads these tokens of a sequence. Those before token 0 are in its state."""
    kept = load_floats(
        state, (tokens + TAPS - 1) * tap_stride + cols, inside & (tokens < 0) & has_past
    )
    return kept + load_floats(x, tokens * x_stride + cols, inside & (tokens >= 0))


@triton.jit
def causal_conv_kernel(
    x, x_stride, weight, weight_stride, bias, state, slot_stride, tap_stride,
    slots, query_starts, seq_lens, out, width,
    TAPS: tl.constexpr, PADDED_TAPS: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    slot, begin, end, has_past = _sequence(slots, query_starts, seq_lens)
    cols = (tl.program_id(1) * COLS + tl.arange(0, COLS))[None, :]
    x += begin * x_stride
    state += slot * slot_stride
    first = begin
    while first < end:
        tokens = first - begin + tl.arange(0, ROWS)[:, None]
        inside = (tokens < end - begin) & (cols < width)
        y = tl.zeros((ROWS, COLS), tl.float32)
        for tap in tl.static_range(TAPS):
            sources = tokens - (TAPS - 1 - tap)
            inputs = _inputs(x, x_stride, state, tap_stride, sources, cols, inside, has_past, TAPS)
            y += inputs * load_floats(weight, tap * weight_stride + cols, cols < width)
        if bias is not None:
            y += load_floats(bias, cols, cols < width)
        tl.store(out + (begin + tokens) * width + cols, y, inside)
        first += ROWS

    taps = tl.arange(0, PADDED_TAPS)[:, None]
    inside, sources = (taps < TAPS - 1) & (cols < width), end - begin - (TAPS - 1) + taps
    latest = _inputs(x, x_stride, state, tap_stride, sources, cols, inside, has_past, TAPS)
    tl.debug_barrier()  # Other threads may still be reading the old state.
    tl.store(state + taps * tap_stride + cols, latest, inside & (end > begin))


@triton.jit
def _gate(gate, offsets, inside, bias, cols, width):
    value = load_floats(gate, offsets, inside)
    if bias is not None:
        value += load_floats(bias, cols, cols < width)
    return value


@triton.jit
def rg_lru_kernel(
    x, x_stride, input_gate, input_stride, input_block_stride,
    recurrent_gate, recurrent_stride, recurrent_block_stride, output_gate, output_stride,
    input_bias, recurrent_bias, output_bias, decay_rates, state, slot_stride,
    slots, query_starts, seq_lens, out, width, size, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    slot, begin, end, has_past = _sequence(slots, query_starts, seq_lens)
    cols = tl.program_id(1) * COLS + tl.arange(0, COLS)
    block, within = cols // size, cols % size
    rates = load_floats(decay_rates, cols, cols < width)
    h = load_floats(state, slot * slot_stride + cols, (cols < width) & has_past)
    first = begin
    while first < end:
        # No load may pass a store, so these tokens are all loaded before any is stored.
        steps = ()
        for row in tl.static_range(ROWS):
            token = first + row
            inside = (cols < width) & (token < end)
            at = token * input_stride + block * input_block_stride + within
            gated = tl.sigmoid(_gate(input_gate, at, inside, input_bias, cols, width))
            gated *= load_floats(x, token * x_stride + cols, inside)
            at = token * recurrent_stride + block * recurrent_block_stride + within
            u = rates * tl.sigmoid(_gate(recurrent_gate, at, inside, recurrent_bias, cols, width))
            a, v = tl.exp(-u), 2 * u
            # As a nears 1, 1 - a * a cancels, so a series takes over.
            tail = 1 - v / 4 * (1 - v / 5 * (1 - v / 6 * (1 - v / 7)))
            share = tl.sqrt(tl.where(v < 0.35, v * (1 - v / 2 * (1 - v / 3 * tail)), 1 - a * a))
            y = tl.where(has_past | (token > begin), tl.fma(a, h, share * gated), gated)
            h = tl.where(token < end, y, h)
            if output_gate is not None:
                at = token * output_stride + cols
                y *= activate(_gate(output_gate, at, inside, output_bias, cols, width), "gelu_tanh")
            steps += (y,)  # type: ignore[assignment]
        for row in tl.static_range(ROWS):
            inside = (cols < width) & (first + row < end)
            tl.store(out + (first + row) * width + cols, steps[row], inside)
        first += ROWS
    tl.store(state + slot * slot_stride + cols, h, (cols < width) & (end > begin))
