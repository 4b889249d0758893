"""Each weight format, stacked in the experts op, against its own dense linear."""

import pytest
import torch

from vllm_backend_ops import ops
from vllm_backend_ops.formats.floats import FloatWeight, WeightOnly
from vllm_backend_ops.formats.fp8 import Fp8Weight
from vllm_backend_ops.formats.grouped import GroupedWeight
from vllm_backend_ops.formats.grouped_rows import encode
from vllm_backend_ops.formats.int4 import Int4Weight
from vllm_backend_ops.formats.int8 import AffineInt8Weight, Int8Weight
from vllm_backend_ops.formats.weight import FORMATS, can_stack, stack

EXPERTS, WIDTH, INNER = 5, 48, 40
SCHEMES = {
    "float": (FloatWeight,),
    "weight-only": (WeightOnly,),
    "weight-only with zeros": (WeightOnly, "weight_zero_point"),
    "int8": (Int8Weight, "smooth", "rotation_block"),
    "int8 with zeros": (Int8Weight, "weight_zero_point"),
    "int4": (Int4Weight, "smooth", "rotation_block", "tables"),
    "grouped": (GroupedWeight,),
    "grouped and reordered": (GroupedWeight, "input_order", "smooth"),
    "fp8": (Fp8Weight, "group_size"),
    "asymmetric": (AffineInt8Weight,),
    "static": (AffineInt8Weight, "input_scale"),
    "static with zeros": (AffineInt8Weight, "input_scale", "input_zero_point", "weight_zero_point"),
}


def random_weight(scheme, outputs, inputs, rotation=8):
    kind, *optional = SCHEMES[scheme]
    if kind is FloatWeight:
        return FloatWeight(torch.randn(outputs, inputs) / inputs**0.5)
    by_output = (outputs, 2) if kind in (WeightOnly, Fp8Weight) else (outputs,)
    width = -(-inputs // 32) * 17 if kind is Int4Weight else inputs
    values = torch.randint(-128, 128, (outputs, width), dtype=torch.int8)
    if kind is GroupedWeight:
        scales = torch.rand(outputs, 2) / (10 * inputs**0.5)
        values = encode(values.view(torch.uint8) % 32, range(-16, 16), 32, scales)
    if kind is Fp8Weight:
        values = values.to(torch.float8_e4m3fn)
    tensors = {
        "qweight": kind.pack(values),
        "input_order": torch.randperm(inputs).int(),
        "group_size": torch.tensor([32]),
        "tables": torch.randint(-64, 64, [4096], dtype=torch.int8),
        "per_channel_scale": (1 + torch.rand(by_output)) / (100 * inputs**0.5),
        "weight_zero_point": torch.randint(-20, 20, by_output, dtype=torch.int8),
        "smooth": 0.5 + torch.rand(inputs),
        "rotation_block": torch.tensor([rotation]),
        "input_scale": (1 + torch.rand(1)) / 40,
        "input_zero_point": torch.randint(-2, 3, [1]),
    }
    return kind.load(
        {n: tensors[n] for n in ("qweight", "per_channel_scale", *optional)}, range(inputs)
    )


@pytest.mark.parametrize("looks_up", [True, False])
def test_rows_are_what_the_linear_multiplies_by(looks_up, monkeypatch):
    """A backend that packs in its own way need not offer `int8_embedding`."""
    weight, ids = random_weight("int8", 37, 136), torch.tensor([36, 0, 17], dtype=torch.int32)
    if not looks_up:
        monkeypatch.setattr(ops.int8_embedding, "kernel", ops.int8_embedding.reference)
        monkeypatch.setattr(ops.int8_embedding, "has_kernel", False)
    # A rotated unit vector has values of one size, so quantizing it loses nothing.
    expected = weight.linear(torch.eye(136), None, None, None).T[ids]
    torch.testing.assert_close(weight.rows(ids, torch.float32), expected)


def test_every_format_is_here():
    assert {kind for kind, *_ in SCHEMES.values()} == set(FORMATS.values())


@pytest.mark.usefixtures("cpu_backend")
@pytest.mark.parametrize("scheme", SCHEMES)
def test_threads_that_take_over_each_others_outputs_give_the_same_bits(scheme, set_threads):
    """So many outputs are read in several streams, and cut into several tasks for each thread."""
    weight, x = random_weight(scheme, 4203, 64), torch.randn(60, 64)
    set_threads(1)
    whole = weight.linear(x, None, None, None)
    for threads in (2, 5):
        set_threads(threads)
        for count in (1, 2, 4, 9, 60):
            rows = torch.randperm(60)[:count]
            assert torch.equal(weight.linear(x[rows], None, None, None), whole[rows])


@pytest.mark.parametrize("tokens", [0, 1, 70])
@pytest.mark.parametrize(
    ("first", "second"), [*zip(SCHEMES, SCHEMES, strict=True), ("static", "weight-only")]
)
def test_stacked_experts_compute_as_their_dense_linears_do(first, second, tokens):
    gate_up = [random_weight(first, 2 * INNER, WIDTH) for _ in range(EXPERTS)]
    down = [random_weight(second, WIDTH, INNER) for _ in range(EXPERTS)]
    biases = torch.randn(EXPERTS, 2 * INNER), torch.randn(EXPERTS, WIDTH)
    x, residual = torch.randn(2, tokens, WIDTH)
    ids, weights = ops.route(torch.randn(tokens, EXPERTS), 2, False)
    expected = residual.double()
    for token, choice in torch.cartesian_prod(torch.arange(tokens), torch.arange(2)).tolist():
        index = ids[token, choice]
        projected = gate_up[index].linear(x[token, None], None, biases[0][index], None)
        activated = ops.gated_activation(projected, "silu")
        result = down[index].linear(activated, None, biases[1][index], None)
        expected[token] += weights[token, choice] * result[0].double()

    assert can_stack(gate_up)
    stacked = gate_up[0].format, stack(gate_up), down[0].format, stack(down)
    actual = ops.stacked_experts(x, ids, weights, *stacked, "silu", *biases, residual)
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize(("other", "rotation"), [("float", 8), ("int8 with zeros", 1), ("int8", 4)])
def test_unlike_experts_are_not_stacked(other, rotation):
    assert not can_stack([random_weight("int8", 8, 16), random_weight(other, 8, 16, rotation)])
