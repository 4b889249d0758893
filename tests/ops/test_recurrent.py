"""The recurrent ops, against float64 on whole sequences."""

from itertools import accumulate

import pytest
import torch
from torch.nn import functional

from support.numerics import FLOATS, assert_rounded, strided
from support.op_calls import int32, valid_calls
from vllm_backend_ops import ops

# How many tokens each sequence brings at each step: prefills, decodes and absences together.
STEPS = [[1, 30, 0, 2], [1, 1, 17, 1], [0, 1, 1, 1], [5, 0, 1, 2]]
LENGTHS = [sum(counts) for counts in zip(*STEPS, strict=True)]
SLOTS = int32([5, 0, 3, 2])


def in_steps(op, *sequences):
    """`op(the step's rows of each tensor, its description)`, put back into whole sequences."""
    done, outputs = [0] * len(LENGTHS), [[] for _ in LENGTHS]
    for counts in STEPS:
        spans = [slice(start, start + count) for start, count in zip(done, counts, strict=True)]
        rows = [torch.cat([t[s] for t, s in zip(each, spans, strict=True)]) for each in sequences]
        done = [span.stop for span in spans]
        result = op(*rows, (SLOTS, int32([0, *accumulate(counts)]), int32(done)))
        for output, part in zip(outputs, result.split(counts), strict=True):
            output.append(part)
    return map(torch.cat, outputs)


def left_over(*shape, dtype=torch.float32):
    """Slots that lie apart, and hold what a failed request may have left."""
    return torch.full((7, 2, *shape), torch.nan, dtype=dtype)[:, 1]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("tokens", "blocks", "inputs", "outputs"),
    [(0, 2, 8, 8), (1, 10, 64, 128), (3, 1, 5, 7), (101, 3, 37, 50)],
)
def test_grouped_linear(tokens, blocks, inputs, outputs, dtype):
    x = strided(torch.randn(tokens, blocks * inputs).to(dtype))
    weight = (torch.randn(blocks, inputs, outputs + 1) / inputs**0.5).to(dtype)[..., 1:]
    bias = torch.randn(blocks, outputs)
    exact = x.double() @ torch.block_diag(*weight.double())
    assert_rounded(ops.grouped_linear(x, weight), exact, 1e-5)
    assert_rounded(ops.grouped_linear(x, weight, bias), exact + bias.flatten(), 1e-5)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("width", "taps", "biased"), [(5, 1, True), (64, 2, False), (300, 4, True)]
)
def test_causal_conv(width, taps, biased, dtype):
    inputs = [torch.randn(length, width).to(dtype) for length in LENGTHS]
    weight, bias = torch.randn(taps, width).to(dtype), torch.randn(width) if biased else None
    state = left_over(taps - 1, width, dtype=dtype)
    outputs = in_steps(
        lambda x, step: ops.causal_conv(strided(x), weight, bias, state, *step), inputs
    )
    for actual, x in zip(outputs, inputs, strict=True):
        padded = functional.pad(x.double().T, (taps - 1, 0))
        exact = functional.conv1d(padded, weight.double().T[:, None], groups=width).T
        assert_rounded(actual, exact + (bias if biased else 0), 1e-5)
    assert state[[1, 4, 6]].isnan().all()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("blocks", "size"), [(1, 5), (4, 32), (2, 300)])
def test_rg_lru(blocks, size, fused, dtype):
    width = blocks * size
    x, output_gates = ([torch.randn(n, width).to(dtype) for n in LENGTHS] for _ in range(2))
    gates = [(2 * torch.randn(n, blocks, 2, size)).to(dtype) for n in LENGTHS]
    rates, state = 10 ** (8 * torch.rand(width) - 6), left_over(width)  # a from 0 to all but 1
    biases = torch.zeros(3, width) if fused else torch.randn(3, width)

    def op(x, gates, output_gate, step):
        if fused:
            return ops.rg_lru(strided(x), *gates.unbind(2), rates, state, *step)
        apart = (each.contiguous() for each in gates.unbind(2))
        return ops.rg_lru(x, *apart, rates, state, *step, *biases[:2], output_gate, biases[2])

    for i, actual in enumerate(in_steps(op, x, gates, output_gates)):
        exact = []
        for token in range(LENGTHS[i]):
            both = gates[i][token].double().transpose(0, 1).flatten(1) + biases[:2]
            gated, a = x[i][token] * both[0].sigmoid(), (-rates * both[1].sigmoid()).exp()
            exact.append(a * exact[-1] + (1 - a * a).sqrt() * gated if exact else gated)
        assert_rounded(state[SLOTS[i]], exact[-1], 1e-5)
        gate = (
            1
            if fused
            else functional.gelu(output_gates[i].double() + biases[2], approximate="tanh")
        )
        assert_rounded(actual, torch.stack(exact) * gate, 2e-5)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("causal_conv", {"slots": int32([0, 4])}, r"slots holds 4, outside \[0, 4\)"),
        ("rg_lru", {"slots": int32([-1, 0])}, "slots holds -1"),
        ("causal_conv", {"state": torch.ones(4, 2, 16)}, r"state must have shape \[any, 3, 16\]"),
        ("rg_lru", {"state": torch.ones(4, 15)}, r"state must have shape \[any, 16\]"),
        ("grouped_linear", {"x": torch.ones(3, 15)}, "x is 15 wide, .* 2 blocks of 8"),
        ("rg_lru", {"input_gate": torch.ones(3, 3, 5)}, "x is 16 wide, .* 3 blocks of 5"),
    ],
)
def test_wrong_calls(name, change, message):
    with pytest.raises(ValueError, match=message):
        getattr(ops, name)(**valid_calls()[name] | change)
