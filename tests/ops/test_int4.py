"""The 4-bit linear, against a reader of the stored bytes that is written from the manual."""

import pytest
import torch

from support.int4 import stored_levels
from vllm_backend_ops import ops
from vllm_backend_ops.formats.int4 import pack_panels


def random_weight(outputs, inputs):
    qweight = torch.randint(256, (outputs, -(-inputs // 32) * 17), dtype=torch.uint8)
    return qweight, torch.randint(-64, 64, (256, 16), dtype=torch.int8)


def sums(x, qweight, tables, first_input=0):
    weight = pack_panels(qweight), torch.ones(len(qweight)), tables.flatten()
    return ops.int4_linear(x, torch.ones(len(x)), *weight, first_input)


@pytest.mark.parametrize("tokens", [1, 2, 3, 4, 5, 9, 10, 16, 17, 32, 33, 300])
@pytest.mark.parametrize(
    ("outputs", "inputs", "first_input"), [(1, 1, 0), (16, 32, 0), (83, 200, 0), (210, 72, 24)]
)
def test_its_sums_are_exact(tokens, outputs, inputs, first_input):
    qweight, tables = random_weight(outputs, first_input + inputs)
    x = torch.randint(-128, 128, (tokens, inputs), dtype=torch.int8)
    levels = stored_levels(qweight, tables)[:, first_input : first_input + inputs]
    assert torch.equal(sums(x, qweight, tables, first_input).double(), x.double() @ levels.T)


@pytest.mark.parametrize("tokens", [1, 9, 40])
@pytest.mark.parametrize(("level", "value"), [(63, 127), (63, -128), (-64, 127), (-64, -128)])
def test_the_largest_values_do_not_saturate(tokens, level, value):
    qweight, tables = random_weight(20, 2048)
    x = torch.full((tokens, 2048), value, dtype=torch.int8)
    assert (sums(x, qweight, tables.fill_(level)) == 2048 * level * value).all()


@pytest.mark.parametrize("sign", [1, -1])
def test_inputs_at_the_edge_of_16_bits_are_summed_exactly(sign):
    """AVX2 adds four products in 16 bits, which hold 127 * 258 and no more."""
    qweight, tables = random_weight(20, 256)
    tables = torch.where(tables < -48, -64, 63).to(torch.int8)
    choices = torch.tensor([64, 64, 65, 65, 66, 127, 0, -127], dtype=torch.int8) * sign
    x = choices[torch.randint(len(choices), (40, 256))]
    assert torch.equal(
        sums(x, qweight, tables).double(), x.double() @ stored_levels(qweight, tables).T
    )


def test_a_token_gets_the_same_bits_alone_and_in_any_batch(set_threads):
    qweight, tables = random_weight(150, 330)
    x, x_scales = ops.quantize(torch.randn(280, 330))
    weight = pack_panels(qweight), torch.rand(150), tables.flatten(), 0, torch.randn(150)
    whole = ops.int4_linear(x, x_scales, *weight)
    for threads, count in ((1, 1), (2, 4), (3, 7), (7, 40)):
        set_threads(threads)
        assert torch.equal(ops.int4_linear(x[:count], x_scales[:count], *weight), whole[:count])


def test_an_embedding_reads_the_stored_rows():
    qweight, tables = random_weight(83, 72)
    ids = torch.randperm(83).int()
    weight = pack_panels(qweight), torch.ones(83), tables.flatten(), torch.ones(72)
    assert torch.equal(
        ops.int4_embedding(ids, *weight).double(), stored_levels(qweight, tables)[ids, :72]
    )
