"""A program takes some columns of one sequence through all its tokens."""

import triton
import triton.language as tl

from vllm_backend_ops.backends.triton.row_kernels import activate, load_floats


@triton.jit
def _sequence(slots, query_starts, seq_lens):
    """Its slot, its first token and the one after its last, and whether it has a past."""
    index = tl.program_id(0)
    begin, end = tl.load(query_starts + index), tl.load(query_starts + index + 1)
    has_past = tl.load(seq_lens + index) > end - begin
    return tl.load(slots + index).to(tl.int64), begin.to(tl.int64), end.to(tl.int64), has_past


@triton.jit
def causal_conv_kernel(
    x, x_stride, weight, weight_stride, bias, state, slot_stride, tap_stride,
    slots, query_starts, seq_lens, out, width,
    TAPS: tl.constexpr, PADDED_TAPS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    slot, begin, end, has_past = _sequence(slots, query_starts, seq_lens)
    columns = tl.program_id(1) * COLS + tl.arange(0, COLS)
    cols, taps = columns[None, :], tl.arange(0, PADDED_TAPS)[:, None]
    inside = (taps < TAPS) & (cols < width)
    weights = load_floats(weight, taps * weight_stride + cols, inside)
    state += slot * slot_stride

    # After the loop comes one more window, whose older taps are the new state.
    token = begin
    window = tl.zeros((PADDED_TAPS, COLS), tl.float32)
    while token <= end:
        source = token - (TAPS - 1) + taps
        kept = (token - begin + taps) * tap_stride + cols
        window = load_floats(state, kept, inside & (source < begin) & has_past)
        given = inside & (source >= begin) & (source < end)
        window += load_floats(x, source * x_stride + cols, given)
        y = tl.sum(window * weights, axis=0)
        if bias is not None:
            y += load_floats(bias, columns, columns < width)
        tl.store(out + token * width + columns, y, (columns < width) & (token < end))
        token += 1
    tl.debug_barrier()  # other threads may still be reading the old state
    tl.store(state + taps * tap_stride + cols, window, inside & (taps < TAPS - 1) & (end > begin))


@triton.jit
def _gate(gate, offsets, bias, cols, inside):
    value = load_floats(gate, offsets, inside)
    if bias is not None:
        value += load_floats(bias, cols, inside)
    return value


@triton.jit
def rg_lru_kernel(
    x, x_stride, input_gate, input_stride, input_block_stride,
    recurrent_gate, recurrent_stride, recurrent_block_stride, output_gate, output_stride,
    input_bias, recurrent_bias, output_bias, decay_rates, state, slot_stride,
    slots, query_starts, seq_lens, out, width, size, COLS: tl.constexpr,
):  # fmt: skip
    slot, begin, end, has_past = _sequence(slots, query_starts, seq_lens)
    cols = tl.program_id(1) * COLS + tl.arange(0, COLS)
    inside, block, within = cols < width, cols // size, cols % size
    rates = load_floats(decay_rates, cols, inside)
    h = load_floats(state, slot * slot_stride + cols, inside & has_past)
    token = begin
    while token < end:
        at = token * input_stride + block * input_block_stride + within
        gated = tl.sigmoid(_gate(input_gate, at, input_bias, cols, inside))
        gated *= load_floats(x, token * x_stride + cols, inside)
        at = token * recurrent_stride + block * recurrent_block_stride + within
        u = rates * tl.sigmoid(_gate(recurrent_gate, at, recurrent_bias, cols, inside))
        a, v = tl.exp(-u), 2 * u
        # As a nears 1, 1 - a * a cancels, so a series takes over.
        tail = 1 - v / 4 * (1 - v / 5 * (1 - v / 6 * (1 - v / 7)))
        share = tl.sqrt(tl.where(v < 0.35, v * (1 - v / 2 * (1 - v / 3 * tail)), 1 - a * a))
        h = tl.where(has_past | (token > begin), a * h + share * gated, gated)
        y = h
        if output_gate is not None:
            gate = _gate(output_gate, token * output_stride + cols, output_bias, cols, inside)
            y = h * activate(gate, "gelu_tanh")
        tl.store(out + token * width + cols, y, inside)
        token += 1
    tl.store(state + slot * slot_stride + cols, h, inside & (end > begin))
