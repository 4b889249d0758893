"""Tolerances that follow from the arithmetic."""

import torch

FLOATS = [torch.float32, torch.bfloat16, torch.float16]
EPS32 = torch.finfo(torch.float32).eps


def assert_rounded(actual, exact, float32_error):
    """`actual` is within `float32_error` of the float64 `exact`, rounded once to its own dtype."""
    assert actual.shape == exact.shape
    info = torch.finfo(actual.dtype)
    allowed = float32_error + (exact.abs() + float32_error).clamp(min=info.tiny) * info.eps / 2
    excess = (actual.double() - exact).abs() - allowed
    assert bool((excess <= 0).all()), f"off by {excess.max():.3g} more than allowed"


def hadamard(size):
    """Entry (i, j) is -1 to the number of bits that i and j share."""
    signs = [[(-1) ** (i & j).bit_count() for j in range(size)] for i in range(size)]
    return torch.tensor(signs, dtype=torch.float64) / size**0.5


def assert_quantized(quantized, exact, smooth=None, rotation=1):
    """`quantized` is the float64 `exact`, smoothed, rotated and rounded to the nearest step."""
    values, scales = quantized
    assert (values.dtype, scales.dtype) == (torch.int8, torch.float32)
    smoothed = exact if smooth is None else exact * smooth.double()
    rotated = smoothed @ torch.block_diag(*[hadamard(rotation)] * (exact.shape[1] // rotation))
    steps = rotated.abs().amax(dim=1) / 127
    torch.testing.assert_close(scales.double(), steps, rtol=1e-5, atol=0)
    assert bool(((values - rotated / steps[:, None]).abs() <= 0.501).all())


def strided(tensor):
    """The same values, in rows that lie apart and start off alignment."""
    rows, width = tensor.shape
    return tensor.new_zeros(rows, width + 3)[:, 1 : width + 1].copy_(tensor)
