# mypy: allow-untyped-defs, allow-incomplete-defs
"""Kernels on rows of logits, which they read in chunks of BLOCK. None of them sorts."""

import triton
import triton.language as tl

_INFINITY = tl.constexpr(float("inf"))
_LOWEST = tl.constexpr(-3.4028234e38)


@triton.jit
def temperature_kernel(logits, stride, vocabulary, temperatures, BLOCK: tl.constexpr):
    row, cols = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    temperature, places = tl.load(temperatures + row), logits + row * stride + cols
    if (temperature != 0) & (temperature != 1):
        scaled = tl.div_rn(tl.load(places, cols < vocabulary), temperature)
        tl.store(places, scaled, cols < vocabulary)


@triton.jit
def _split_at(logits, vocabulary, pivot, largest, BLOCK: tl.constexpr):
    """Returns the mass of the logits from `pivot` up, the least of them, and the best of the rest.

    A logit's mass is exp(logit - largest), or 1 if `largest` is None.
    """
    mass = tl.full((BLOCK,), 0, tl.float32)
    above, below = mass + _INFINITY, mass - _INFINITY
    for start in range(0, vocabulary, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        x = tl.load(logits + cols, cols < vocabulary, -_INFINITY)
        if largest is None:
            mass += (x >= pivot).to(tl.float32)
        else:
            mass += tl.where(x >= pivot, tl.exp(x - largest), 0)
        above = tl.minimum(above, tl.where(x >= pivot, x, _INFINITY))
        below = tl.maximum(below, tl.where(x < pivot, x, -_INFINITY))
    return tl.sum(mass), tl.min(above), tl.max(below)


@triton.jit
def _bisect(logits, vocabulary, low, high, wanted, largest, BLOCK: tl.constexpr):
    """Finds the best logit from `low` to `high` from which up there is the `wanted` mass.

    Each pass moves a bound to a real logit, so it takes few where the logits lie far apart.
    """
    while low < high:
        middle = low / 2 + high / 2
        pivot = tl.where((middle > low) & (middle < high), middle, high)
        mass, above, below = _split_at(logits, vocabulary, pivot, largest, BLOCK)
        low, high = tl.where(mass >= wanted, above, low), tl.where(mass >= wanted, high, below)
    return low


@triton.jit
def filter_kernel(logits, stride, vocabulary, top_k, top_p, min_p, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    logits += row * stride
    k = tl.full((), 0, tl.int32) if top_k is None else tl.load(top_k + row)
    p = tl.full((), 1, tl.float32) if top_p is None else tl.load(top_p + row)
    least = tl.full((), 0, tl.float32) if min_p is None else tl.load(min_p + row)
    has_k = (k > 0) & (k < vocabulary)
    if has_k | (p < 1) | (least > 0):
        _, floor, _ = _split_at(logits, vocabulary, _LOWEST, None, BLOCK)
        _, _, largest = _split_at(logits, vocabulary, _INFINITY, None, BLOCK)
        if least > 0:
            _, floor, _ = _split_at(logits, vocabulary, largest + tl.log(least), None, BLOCK)
        if has_k:
            floor = _bisect(logits, vocabulary, floor, largest, k.to(tl.float32), None, BLOCK)
        if p < 1:
            total, _, _ = _split_at(logits, vocabulary, floor, largest, BLOCK)
            floor = _bisect(logits, vocabulary, floor, largest, p * total, largest, BLOCK)
        for start in range(0, vocabulary, BLOCK):
            cols = start + tl.arange(0, BLOCK)
            x = tl.load(logits + cols, cols < vocabulary, _INFINITY)
            tl.store(logits + cols, tl.where(x < floor, -_INFINITY, x), cols < vocabulary)


@triton.jit
def _weights(x, largest, temperature):
    """Unnormalized probabilities. They are float64, so that a draw finds the reference's token."""
    exponents = (x.to(tl.float64) - largest.to(tl.float64)) / temperature
    return tl.where(x == -_INFINITY, 0, tl.exp(exponents))


@triton.jit
def chunk_kernel(logits, stride, vocabulary, temperatures, peaks, masses, BLOCK: tl.constexpr):
    """Stores each chunk's largest logit, and its mass with that logit's as the unit."""
    row, cols = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(logits + row * stride + cols, cols < vocabulary, -_INFINITY)
    temperature = (
        tl.full((), 1, tl.float32) if temperatures is None else tl.load(temperatures + row)
    )
    place, peak = row * tl.num_programs(1) + tl.program_id(1), tl.max(x)
    tl.store(peaks + place, peak)
    if temperature > 0:
        tl.store(masses + place, tl.sum(_weights(x, peak, temperature)))


@triton.jit
def _splitmix64(state):
    state += tl.full((), 0x9E3779B97F4A7C15, tl.uint64)
    state = (state ^ state >> 30) * tl.full((), 0xBF58476D1CE4E5B9, tl.uint64)
    state = (state ^ state >> 27) * tl.full((), 0x94D049BB133111EB, tl.uint64)
    return state ^ state >> 31


@triton.jit
def _first(flags):
    """The place of the first that is set, or 0 if none is."""
    places = tl.arange(0, flags.shape[0])
    return tl.min(tl.where(flags, places, flags.shape[0])) % flags.shape[0]


@triton.jit
def _passing(weights, target):
    """Where the running sum passes `target`, and how far before the target that weight begins.

    If rounding leaves the sum short, it is the last place that has any weight.
    """
    places = tl.arange(0, weights.shape[0])
    last = tl.max(tl.where(weights > 0, places, 0))
    place = _first((weights > 0) & ((tl.cumsum(weights, 0) > target) | (places == last)))
    return place, target - tl.sum(tl.where(places < place, weights, 0))


@triton.jit
def sample_kernel(
    logits, stride, vocabulary, temperatures, seeds, positions, peaks, masses, chunks, out,
    PADDED_CHUNKS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Picks a chunk, and then a token in it."""
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_CHUNKS)
    peak = tl.load(peaks + row * chunks + lanes, lanes < chunks, -_INFINITY)
    temperature, largest = tl.load(temperatures + row), tl.max(peak)
    chunk, target = _first(peak == largest), tl.full((), 0, tl.float64)
    if temperature > 0:
        seed, position = tl.load(seeds + row).to(tl.uint64), tl.load(positions + row).to(tl.uint64)
        draw = (_splitmix64(_splitmix64(seed) + position) >> 11).to(tl.float64) / (1 << 53)
        mass = tl.load(masses + row * chunks + lanes, lanes < chunks, 0)
        mass *= _weights(peak, largest, temperature)
        chunk, target = _passing(mass, draw * tl.sum(mass))
    cols = chunk * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(logits + row * stride + cols, cols < vocabulary, -_INFINITY)
    if temperature > 0:
        place, _ = _passing(_weights(x, largest, temperature), target)
    else:
        place = _first(x == largest)
    # In a row of NaN, the padding would be the most likely.
    tl.store(out + row, tl.minimum(chunk * BLOCK + place, vocabulary - 1))


@triton.jit(do_not_specialize=["count", "ids_stride"])
def logprobs_kernel(
    logits, stride, vocabulary, token_ids, ids_stride, count, peaks, masses, chunks, out,
    PADDED_CHUNKS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_CHUNKS)
    peak = tl.load(peaks + row * chunks + lanes, lanes < chunks, -_INFINITY)
    mass, largest = tl.load(masses + row * chunks + lanes, lanes < chunks, 0), tl.max(peak)
    log_total = tl.log(tl.sum(mass * _weights(peak, largest, 1.0))).to(tl.float32)
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    ids = tl.load(token_ids + row * ids_stride + cols, cols < count, -1)
    x = tl.load(logits + row * stride + ids, (ids >= 0) & (ids < vocabulary), -_INFINITY)
    tl.store(out + row * count + cols, x - largest - log_total, cols < count)


@triton.jit
def ranks_kernel(logits, stride, vocabulary, token_ids, out, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    logits += row * stride
    token, counts = tl.load(token_ids + row), tl.full((BLOCK,), 0, tl.int32)
    own = tl.load(logits + token, (token >= 0) & (token < vocabulary), -_INFINITY)
    for start in range(0, vocabulary, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        counts += (cols < vocabulary) & (tl.load(logits + cols, cols < vocabulary) >= own)
    tl.store(out + row, tl.sum(counts))
