"""What conformance cannot show of the linears: exact values, and the harder references."""

import pytest
import torch

from support.numerics import EPS32, assert_rounded, strided
from vllm_backend_ops import ops

# Tokens, inputs, outputs. The conformance suite has the smaller shapes, and the other dtypes.
SHAPES = [(2, 67, 131), (131, 2560, 50)]


def int8(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_is_read_exactly(dtype):
    weight = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)[:, None]
    actual = ops.linear(torch.ones(1, 1), weight)
    # The contract lets bfloat16's subnormal numbers, under 1.2e-38, count as zero.
    flushed = (actual == 0) & (weight.T.float().abs() < torch.finfo(torch.float32).tiny)
    expected = torch.where(flushed, 0, weight.float().T)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("tokens", [1, 5, 70])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_inputs_are_rounded_only_for_bfloat16_products(tokens, dtype, backend):
    x = torch.randn(tokens, 101)
    x[0, :2] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8])  # ties, which go to the even neighbour
    rounds = dtype == torch.bfloat16 and backend.device.description == "avx512-bf16"
    actual = ops.linear(x, torch.eye(101, dtype=dtype))
    assert torch.equal(actual, x.bfloat16().float() if rounds else x)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_outputs_round_to_nearest_even(dtype):
    # Every float32 with 12 mantissa bits, ties among them, and its two neighbours.
    bits = torch.arange(-(2**31), 2**31, 2**11)[:, None] + torch.tensor([-1, 0, 1])
    weight = bits.to(torch.int32).view(torch.float32).view(-1, 1)
    actual = ops.linear(torch.ones(1, 1, dtype=dtype), weight)
    torch.testing.assert_close(actual, weight.to(dtype).T, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("tokens", [1, 2, 9])
@pytest.mark.parametrize("inputs", [2, 960, 131071])
def test_int8_sums_are_exact_at_the_ends_of_the_range(tokens, inputs):
    ends = torch.tensor([-128, -127, 127], dtype=torch.int8)
    x, weight = ends[torch.randint(3, (tokens, inputs))], ends[torch.randint(3, (19, inputs))]
    x[0], weight[0], weight[1] = -128, -128, 127
    actual = ops.int8_linear(x, torch.ones(tokens), ops.pack_int8_weight(weight), torch.ones(19))
    assert torch.equal(actual, (x.long() @ weight.long().T).float())


def test_int8_sums_are_exact_for_every_pair_of_neighbouring_inputs():
    """AVX2 sums each pair's products in 16 bits."""
    values = torch.arange(-128, 128, dtype=torch.int8)
    x = torch.cartesian_prod(values, values).view(-1, 32)
    weight = torch.tensor([[127, 127], [-128, -128], [127, -128], [-128, 127]]).repeat(1, 16)
    packed = ops.pack_int8_weight(weight.to(torch.int8))
    actual = ops.int8_linear(x, torch.ones(len(x)), packed, torch.ones(4))
    assert torch.equal(actual, (x.long() @ weight.T).float())


@pytest.mark.parametrize("groups", [1, 3])
@pytest.mark.parametrize(("tokens", "group_size", "outputs"), SHAPES)
def test_weight_only_linear(tokens, group_size, outputs, groups):
    x = strided(torch.randn(tokens, groups * group_size))
    weight = strided(int8(outputs, groups * group_size))
    scales, bias = torch.rand(outputs, groups) / 100, torch.randn(outputs)
    residual = strided(torch.randn(tokens, outputs))
    for zeros in (None, int8(outputs, groups)):
        shift = 0 if zeros is None else zeros.repeat_interleave(group_size, dim=1)
        exact = (weight.double() - shift) * scales.repeat_interleave(group_size, dim=1)
        actual = ops.weight_only_linear(x, weight, scales, zeros, bias, residual)
        error = 4 * EPS32 * (x.double().abs() @ exact.abs().T + 4)
        assert_rounded(actual, x.double() @ exact.T + bias + residual, error)


@pytest.mark.parametrize("symmetric_inputs", [False, True])
@pytest.mark.parametrize(("tokens", "inputs", "outputs"), SHAPES)
def test_zero_points(tokens, inputs, outputs, symmetric_inputs):
    x, weight = strided(int8(tokens, inputs)), int8(outputs, inputs)
    x_scales, scales = torch.rand(tokens) / 100, torch.rand(outputs) / 100
    x_zeros, zeros = int8(tokens).float() * (not symmetric_inputs), int8(outputs).float()
    residual = torch.randn(tokens, outputs)
    steps = x_scales.double().outer(scales.double())
    exact = (x.double() - x_zeros[:, None]) @ (weight.double() - zeros[:, None]).T * steps

    given, sums = None if symmetric_inputs else x_zeros, weight.sum(dim=1).float()
    terms = ops.zero_point_terms(x, x_scales, given, scales, zeros, sums, residual)
    actual = ops.int8_linear(x, x_scales, ops.pack_int8_weight(weight), scales, None, terms)

    assert_rounded(actual, exact + residual, 4 * EPS32 * (inputs * 256**2 * steps + residual.abs()))
