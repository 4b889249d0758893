"""The Triton kernels on a GPU. They need neither vLLM nor the C++ module:

PYTHONPATH=ops pytest --noconftest tests/ops/test_triton_{gpu,kernels,graphs}.py

The other two files also run in the interpreter. This one has a real model's sizes.
"""

import os

import pytest
import torch

from support.triton_backend import assert_conforms, on_triton  # noqa: F401
from triton_step import Decoder, Shape
from vllm_backend_ops import ops
from vllm_backend_ops.backends import triton as triton_backend
from vllm_backend_ops.backends.triton import attention, linear, products, recurrent, rows
from vllm_backend_ops.conformance import product_cases, row_cases
from vllm_backend_ops.conformance.draw import Draw
from vllm_backend_ops.op import OPS

DEVICE = torch.accelerator.current_accelerator(check_available=True)
pytestmark = pytest.mark.skipif(
    DEVICE is None or os.environ.get("TRITON_INTERPRET") == "1", reason="It needs a GPU."
)


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=DEVICE, dtype=dtype)


def int8(*shape):
    return torch.randint(-128, 128, shape, device=DEVICE, dtype=torch.int8)


def int32(*values):
    return torch.tensor(values, device=DEVICE, dtype=torch.int32)


@pytest.fixture(params=range(len(products.TILES)))
def each_tile(request, monkeypatch):
    monkeypatch.setattr(products, "choose_tile", lambda *_: products.TILES[request.param])


@pytest.mark.parametrize("op", sorted(triton_backend.backend_ops()))
def test_it_conforms(op):
    assert_conforms(op, 100)


@pytest.mark.parametrize(
    ("width", "rotation"), [(2048, 64), (4096, 64), (5000, 8), (14336, 128), (65536, 64)]
)
@pytest.mark.parametrize("op", sorted(OPS.keys() & vars(rows)))
def test_wide_rows_conform(op, width, rotation, monkeypatch):
    def wide(draw, quantizes):
        quantizing = {"smooth": draw.positive(width), "rotation": rotation}
        return width, quantizing if quantizes else {}

    monkeypatch.setattr(row_cases, "_width", wide)
    assert_conforms(op, 3)


@pytest.mark.parametrize("op", ["causal_conv", "grouped_linear", "rg_lru"])
def test_long_sequences_conform(op, monkeypatch):
    monkeypatch.setattr(Draw, "tokens", lambda draw, most=0: draw.choice([255, 512, 1031]))
    assert_conforms(op, 12)


@pytest.mark.parametrize("op", ["linear", "int8_linear", "int4_linear", "stacked_experts"])
def test_each_tile_conforms(op, each_tile, monkeypatch):
    monkeypatch.setattr(product_cases, "FORMATS", ["float", "int8", "int4"])
    assert_conforms(op, 12)


def assert_exact_products(tokens, inputs, outputs):
    x, weight = int8(tokens, inputs), int8(outputs, inputs)
    scales = [normal(size, dtype=torch.float32) for size in (tokens, outputs)]
    arguments = x, scales[0], weight, scales[1]
    assert torch.equal(linear.int8_linear(*arguments), ops.int8_linear.reference(*arguments))


@pytest.mark.parametrize("shape", [(1, 4096, 4096), (2049, 4112, 4112), (300, 14336, 1001)])
def test_each_tile_is_exact(each_tile, shape):
    assert_exact_products(*shape)


@pytest.mark.parametrize("tokens", [1, 16, 17, 64, 200, 513, 8191])
@pytest.mark.parametrize(("inputs", "outputs"), [(4096, 28672), (14336, 4096), (2048, 2048)])
def test_a_models_linears_are_exact(tokens, inputs, outputs):
    assert_exact_products(tokens, inputs, outputs)


@pytest.mark.parametrize("tokens", [1, 2, 16, 64, 513])
@pytest.mark.parametrize(("inputs", "outputs"), [(4096, 6144), (14336, 4096), (576, 1001)])
def test_a_models_4_bit_linears_are_exact(tokens, inputs, outputs):
    scales = [normal(size, dtype=torch.float32) for size in (tokens, outputs)]
    panels, tables = int8(-(-outputs // 16), inputs // 32 * 272), int8(4096) >> 1
    arguments = int8(tokens, inputs), scales[0], panels, scales[1], tables
    assert torch.equal(linear.int4_linear(*arguments), ops.int4_linear.reference(*arguments))


def test_the_largest_sums_are_exact(each_tile):
    x, ones = int8(3, 131071).fill_(-128), torch.ones(3, device=DEVICE)
    assert (linear.int8_linear(x, ones, x, ones) == 131071 * 128 * 128).all()


def test_offsets_pass_32_bits():
    tokens, width = (1 << 19) + 5, 4096
    if torch.accelerator.get_memory_info()[0] < 6 * tokens * width:
        pytest.skip("It needs 13 GB of free memory.")
    x, weight, scales = normal(tokens, width), int8(width, width), normal(width).float()

    def block(x):
        quantized = rows.rms_norm_quant(x, None, 1e-5)
        return linear.int8_linear(*quantized, weight, scales, None, x, x.dtype)

    assert torch.equal(block(x)[-9:], block(x[-9:]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_every_tile_gives_the_same_bits(dtype, monkeypatch):
    x, weight = int8(300, 4096), int8(1008, 4096)
    x_scales, weight_scales = (normal(size, dtype=torch.float32) / 512 for size in (300, 1008))
    bias, residual = normal(1008), normal(300, 1008)
    for addends in ((bias, residual), (bias, None), (None, residual)):
        results = []
        for tile in products.TILES:
            monkeypatch.setattr(products, "choose_tile", lambda *_, tile=tile: tile)
            results.append(linear.int8_linear(x, x_scales, weight, weight_scales, *addends, dtype))
        assert all(torch.equal(each, results[0]) for each in results)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("inputs", [128, 4112])
def test_every_tile_gives_the_same_bits_on_float_weights(inputs, dtype, monkeypatch):
    x, weight = normal(300, inputs, dtype=torch.float32), normal(1008, inputs, dtype=dtype)
    bias, results = normal(1008), []
    for tile in products.TILES:
        monkeypatch.setattr(products, "choose_tile", lambda *_, tile=tile: tile)
        results.append(linear.linear(x, weight, bias))
    assert all(torch.equal(each, results[0]) for each in results)


@pytest.mark.parametrize(("width", "inner"), [(4096, 14336), (576, 1536)])
def test_a_token_gets_the_same_bits_in_any_batch(width, inner):
    x, residual, gain = normal(2100, width), normal(2100, width), normal(width)
    gate_up = int8(2 * inner, width), normal(2 * inner).float() / 4096
    down = int8(width, inner), normal(width).float() / 4096
    smooth = normal(width).float(), normal(inner).float()

    def mlp(tokens):
        summed = residual[tokens].clone()
        quantized = rows.rms_norm_quant(x[tokens], gain, 1e-5, summed, smooth[0], 64)
        hidden = linear.int8_linear(*quantized, *gate_up, out_dtype=x.dtype)
        quantized = rows.gated_activation_quant(hidden, "silu", smooth[1], 64)
        return linear.int8_linear(*quantized, *down, None, summed)

    together = mlp(slice(None))
    for count in (1, 2, 16, 17, 33, 64, 65, 129, 256, 700, 2048):
        assert torch.equal(mlp(slice(7, 7 + count)), together[7 : 7 + count]), count


def test_a_recurrent_block_gives_the_same_bits_wherever_a_prompt_is_cut():
    x, taps, gates = normal(300, 2560), normal(4, 2560), normal(10, 256, 512) / 16
    rates = normal(2560).float().abs()

    def block(*cuts):
        recent, state, outputs = normal(1, 3, 2560), normal(1, 2560).float(), []
        for part in x.tensor_split(cuts):
            sequence = int32(0), int32(0, len(part)), int32(sum(map(len, outputs)) + len(part))
            y = recurrent.causal_conv(part, taps, None, recent, *sequence)
            both = linear.grouped_linear(y, gates).view(len(y), 10, 2, 256).unbind(2)
            outputs.append(recurrent.rg_lru(y, *both, rates, state, *sequence, output_gate=part))
        return torch.cat(outputs), state

    assert all(map(torch.equal, block(), block(1, 3, 70, 298, 299)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("size", [64, 128, 256, 512])
@pytest.mark.parametrize("window", [0, 1000])
def test_a_long_prompt_attends_alike_wherever_it_is_cut(window, size, dtype):
    length, cache = 3000, normal(200, 2, 16, 2 * size, dtype=dtype)
    query, table = normal(length, 8 * size).float(), torch.randperm(200).to(DEVICE).int()[None]

    def attend(op, begin, end):
        sequence = table, int32(0, end - begin), int32(end)
        return op(query[begin:end], cache, *sequence, size**-0.5, window)

    whole = attend(attention.paged_attention, 0, length)
    # Rounding the weights to bfloat16 moves a mean of values within ±6 by at most 6 / 256.
    tolerance = 6 / 256 if dtype == torch.bfloat16 else 1e-4
    assert (whole - attend(ops.paged_attention.reference, 0, length)).abs().max() < tolerance
    for begin, end in ((0, 1), (255, 258), (700, 2100), (2999, 3000)):
        assert torch.equal(attend(attention.paged_attention, begin, end), whole[begin:end])


@pytest.mark.parametrize("size", [64, 128, 256])
def test_a_token_attends_alike_on_the_int8_cache(size):
    cache, query = int8(64, 2, 16, 2 * size + 8), normal(1024, 8 * size).float()
    ops.int8_cache_write(*normal(2, 1024, 2 * size), cache, torch.arange(1024, device=DEVICE))

    def attend(count):
        sequence = int32(range(64)), int32(0, count), int32(1024)
        return ops.int8_paged_attention(query[-count:], cache, *sequence, size**-0.5)

    assert torch.equal(attend(1), attend(1024)[-1:])


@pytest.mark.parametrize("op", ["filter_logits", "sample", "token_logprobs", "token_ranks"])
def test_a_large_vocabulary_conforms(op, monkeypatch):
    def logits(draw):
        return draw.normal(5, 151936, scale=4, dtype=torch.float32).round(decimals=1)

    monkeypatch.setattr(row_cases, "_logits", logits)
    assert_conforms(op, 12)


SHAPES = {
    "dense": Shape(layers=2, vocabulary=32000),
    "experts": Shape(layers=2, width=2048, inner=768, vocabulary=32000, experts=128, top_k=8),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("kind", ["bfloat16", "int8", "int4"])
def test_a_decoder_gives_a_request_the_same_logits_in_any_batch(kind, shape):
    decoder = Decoder(SHAPES[shape], kind, DEVICE, requests=70, context=600)
    together = decoder.step(decoder.batch(70, 1))[1]
    for count in (1, 2, 17, 33):
        assert torch.equal(decoder.step(decoder.batch(count, 1))[1], together[:count]), count


@pytest.mark.parametrize("requests", [1, 5])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("kind", ["bfloat16", "int8", "int4"])
def test_a_graph_holds_a_whole_step(kind, shape, requests):
    if (recorder := triton_backend.backend_recorder()) is None:
        pytest.skip("Graphs need CUDA.")
    decoder = Decoder(SHAPES[shape], kind, DEVICE, requests, context=600)
    batch, results = decoder.batch(requests, 1), []
    # As in the engine, a prefill comes first, and the kernels meet a decode's sizes under capture.
    decoder.step(decoder.batch(1, 100))
    graph = recorder.record(lambda: results.extend(decoder.step(batch)))
    assert graph.obstacle is None
    for _ in range(3):
        assert all(map(torch.equal, results, decoder.step(batch)))
        batch.token_ids.add_(1)
        batch.seq_lens.sub_(150)
        graph.replay()
