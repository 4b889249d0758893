"""The Triton kernels at small sizes, on a GPU or in the interpreter, as `ci/test triton` runs them.

They take the paths that the conformance suite's cases seldom or never reach.
"""

import itertools

import pytest
import torch

import triton_step
from support.triton_backend import assert_conforms, on_triton  # noqa: F401
from vllm_backend_ops import ops
from vllm_backend_ops.backends import triton as triton_backend
from vllm_backend_ops.backends.triton import attention, launching, products, sampling
from vllm_backend_ops.conformance import product_cases
from vllm_backend_ops.conformance.draw import MAKERS, Case, Draw
from vllm_backend_ops.registry import select_backend

if reason := triton_backend.backend_unavailable_reason():
    pytest.skip(reason, allow_module_level=True)

KERNELS, DEVICE = triton_backend.backend_ops(), triton_backend.backend_device().type
# The interpreter takes long over these. The slow tests give every op the suite's 30 cases.
FEWER_CASES = {
    "int8_paged_attention": 2, "paged_attention": 4, "span_attention": 2, "pack_int8_weight": 1,
    "int4_linear": 8, "stacked_experts": 5, "rotary_int8_cache_write": 5, "rotary_cache_write": 12,
    "route": 12, "grouped_route": 12,
}  # fmt: skip


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def int32(*values):
    return torch.tensor(values, device=DEVICE, dtype=torch.int32)


@pytest.fixture
def sums_in_order(monkeypatch):
    """The interpreter multiplies with BLAS, where a row's place changes the order of its sums."""

    def matmul(left, right, dtype):
        return (left.astype(dtype)[:, :, None] * right).cumsum(axis=1, dtype=dtype)[:, -1]

    if DEVICE == "cpu":
        monkeypatch.setattr("numpy.matmul", matmul)


@pytest.fixture
def launches(monkeypatch):
    """The name and the arguments of each kernel that runs."""
    seen, launch = [], launching.launch

    def note(kernel, grid, **arguments):
        seen.append((kernel.__name__, arguments))
        launch(kernel, grid, **arguments)

    monkeypatch.setattr(launching, "launch", note)
    return seen


@pytest.mark.parametrize("op", sorted(KERNELS))
def test_it_conforms(op):
    assert_conforms(op, FEWER_CASES.get(op, 30))


@pytest.mark.parametrize("inputs", [32, 96, 2048 + 64])
def test_one_token_streams_4_bit_weights_exactly(inputs, launches):
    with torch.device(DEVICE):
        weight = triton_step.random_weight("int4", 21, inputs)
    arguments = *ops.quantize(normal(1, inputs)), weight.panels, weight.scales, weight.tables
    assert torch.equal(ops.int4_linear(*arguments), ops.int4_linear.reference(*arguments))
    assert launches[-1][1]["ROWS"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("tile", products.TILES, ids=str)
@pytest.mark.parametrize("op", ["linear", "int4_linear", "stacked_experts"])
def test_each_tile_conforms(op, tile, monkeypatch):
    monkeypatch.setattr(product_cases, "FORMATS", ["float", "int8", "int4"])
    monkeypatch.setattr(products, "choose_tile", lambda *_: tile)
    assert_conforms(op, 6)


def mixture(kind, tokens, experts=3):
    """The arguments of `stacked_experts`. No token chooses expert 1."""
    with torch.device(DEVICE):
        gate_up, down = (
            [triton_step.random_weight(kind, outputs, 64) for _ in range(experts)]
            for outputs in (128, 64)
        )
    ids = int32(*([[0, 2], [2, 0]] * tokens)[:tokens])
    linears = gate_up[0].format, triton_step.stack(gate_up), down[0].format, triton_step.stack(down)
    return normal(tokens, 64), ids, normal(tokens, 2).abs(), *linears, "silu"


@pytest.mark.parametrize("kind", ["bfloat16", "int8", "int4"])
@pytest.mark.usefixtures("sums_in_order")
def test_experts_match_the_reference_and_never_ask_which_were_chosen(kind, monkeypatch):
    arguments = mixture(kind, 19)
    select_backend("reference")
    expected = ops.stacked_experts(*arguments)
    select_backend("triton")
    alone = ops.stacked_experts(*(each[:1] for each in arguments[:3]), *arguments[3:])
    with monkeypatch.context() as patch:
        for read in ("tolist", "item", "unique", "__int__", "__bool__"):
            patch.setattr(torch.Tensor, read, None)
        together = ops.stacked_experts(*arguments)
    # An input may round to either int8 step, or to the nearest bfloat16.
    assert ((together - expected).abs() <= 2 / 127 * expected.abs().amax(1, keepdim=True)).all()
    assert torch.equal(alone, together[:1])


@pytest.mark.parametrize("sees", [{}, {"window": 70}], ids=["all", "a window"])
@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, pytest.param(torch.float32, marks=pytest.mark.slow)]
)
@pytest.mark.usefixtures("sums_in_order")
def test_a_token_attends_alike_in_any_batch_and_split(dtype, sees, launches, monkeypatch):
    monkeypatch.setattr(attention, "SPAN", 64)
    cache, query = normal(14, 1, 16, 32, dtype=dtype), normal(200, 32, dtype=dtype).float()
    options = {"scale": 0.25, "sinks": normal(2)} | sees

    def attend(op, *parts):
        """Each part of the prompt comes as a sequence of its own."""
        starts = int32(0, *itertools.accumulate(map(len, parts)))
        table, lengths = int32(*[range(14)] * len(parts)), int32(*(each.stop for each in parts))
        return op(query[list(itertools.chain(*parts))], cache, table, starts, lengths, **options)

    monkeypatch.setattr(attention, "choose_splits", lambda *_: 1)
    whole = attend(ops.paged_attention, range(150, 200))
    # Rounding the weights to bfloat16 moves a mean of values within ±4 by at most 4 / 256.
    tolerance = 4 / 256 if dtype == torch.bfloat16 else 1e-5
    assert (whole - attend(ops.paged_attention.reference, range(150, 200))).abs().max() < tolerance
    monkeypatch.setattr(attention, "choose_splits", lambda *_: 3)
    parts = attend(ops.paged_attention, range(199, 200), range(189, 195))
    assert torch.equal(parts, whole[[49, *range(39, 45)]])
    assert [name for name, _ in launches] == [*["attention_kernel"] * 2, "merge_kernel"]


@pytest.mark.parametrize("op", ["filter_logits", "sample", "token_logprobs", "token_ranks"])
def test_a_row_of_several_chunks_conforms(op, monkeypatch):
    monkeypatch.setattr(sampling, "CHUNK", 128)
    monkeypatch.setitem(sampling._WHOLE_ROW, "BLOCK", 128)
    assert_conforms(op, 8)


def test_a_draw_passes_over_chunks_that_are_ruled_out(monkeypatch):
    def few_left(draw: Draw):
        logits = torch.full((8, 700), -torch.inf)
        logits[:, [130, 131, 699]] = draw.normal(8, 3, dtype=torch.float32)
        numbers = {"seeds": draw.integers(-(2**63), 2**63 - 1, 8), "positions": torch.arange(8)}
        return Case({"logits": logits, "temperatures": draw.positive(8)} | numbers)

    monkeypatch.setattr(sampling, "CHUNK", 128)
    monkeypatch.setitem(MAKERS, "sample", few_left)
    assert_conforms("sample", 2)


def test_logits_that_are_not_numbers_still_give_real_ids():
    logits, zeros = normal(2, 10).fill_(torch.nan), int32(0, 0).long()
    ops.filter_logits(logits, int32(3, 3), normal(2).fill_(0.5))
    tokens = ops.sample(logits, int32(0, 1).float(), zeros, zeros)
    assert ((tokens >= 0) & (tokens < 10)).all()
    assert ops.route(logits, 3, True)[0].tolist() == [[0, 1, 2]] * 2


def test_an_id_or_a_slot_out_of_range_touches_no_memory():
    memory = normal(3, 1, 16, 32)
    before, cache = memory.clone(), memory[1:2]
    ops.cache_write(normal(2, 16), normal(2, 16), cache, int32(16, -2).long())
    assert torch.equal(memory, before)
    assert not ops.embedding(int32(-1, 16), cache[0, 0]).any()


@pytest.mark.slow
@pytest.mark.parametrize("experts", ["0", "3"])
def test_the_benchmark_of_a_step_runs(experts, capsys):
    sizes = "--layers 1 --width 64 --inner 64 --heads 2 --kv-heads 1 --head-size 32 --vocabulary 48"
    timing = "--context 20 --copy-mib 1 --seconds 0 --rounds 1"
    triton_step.main([*sizes.split(), *timing.split(), "--experts", experts])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[-3:]]
    assert [row[0] for row in rows] == ["| bfloat16", "| int8", "| int4"]
    assert all(float(row[1]) > 0 and float(row[3]) > 0 for row in rows)
