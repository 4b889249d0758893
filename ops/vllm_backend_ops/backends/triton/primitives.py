# mypy: allow-untyped-defs, allow-incomplete-defs
"""The loads, roundings and products that the kernels share."""

import triton
import triton.language as tl

# The interpreter cuts a number down to bfloat16, and multiplies such matrices as integers.
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def load_floats(pointer, offsets, mask):
    return tl.load(pointer + offsets, mask, other=0).to(tl.float32)


@triton.jit
def narrow(x, dtype: tl.constexpr):
    """Rounds float32 numbers to the nearest of this type."""
    if _INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.int32, bitcast=True)
        x = tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)).to(tl.float32, bitcast=True), x)
    return x.to(dtype)


@triton.jit
def float_dot(left, right, sums):
    """sums + left · right. It runs on the tensor cores, and rounds `left`, if `right` is bfloat16.

    Either way the terms join the sums in their order, so a tile's size changes no bit.
    """
    if right.dtype == tl.bfloat16 and left.dtype != tl.bfloat16:
        left = narrow(left.to(tl.float32), tl.bfloat16)
    if right.dtype == tl.bfloat16 and not _INTERPRETED:
        sums = tl.dot(left, right, sums)
    else:
        sums = tl.dot(left.to(tl.float32), right.to(tl.float32), sums, input_precision="ieee")
    return sums


@triton.jit
def rotate(x, STAGES: tl.constexpr):
    """The orthonormal Hadamard transform of each 2 ** STAGES adjacent values."""
    x *= 0.5 ** (STAGES / 2)
    for stage in tl.static_range(STAGES):
        # Each pair (a, b) becomes (a + b, a - b). Unlike a split, a sum keeps the layout.
        pairs = tl.reshape(x, x.numel >> (stage + 1), 2, 1 << stage)
        sums = tl.sum(pairs, axis=1, keep_dims=True)
        is_first = tl.arange(0, 2)[None, :, None] == 0
        x = tl.reshape(tl.where(is_first, sums, sums - 2 * pairs), x.shape)
    return x


@triton.jit
def round_to_int8(x):
    """Returns each row's int8 values, and its scale in a column."""
    # A maximum of floats passes over NaN. That of their bits does not, and has the same order.
    largest = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, axis=-1, keep_dims=True)
    scale = largest.to(tl.float32, bitcast=True) / 127
    scale = tl.where(scale < 1.1754944e-38, 1.1754944e-38, scale)
    # This sum has no room for a fraction, so its lowest byte is the rounded value.
    return (x * (1 / scale) + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8), scale
