"""Cache writes, rotary and paged attention, against float64 on tensors that are not paged."""

from itertools import accumulate

import pytest
import torch
from torch.nn import functional

from support.numerics import FLOATS, assert_rounded, strided
from vllm_backend_ops import ops
from vllm_backend_ops.registry import load_backend

# Each sequence's length and how many of its last tokens are queries.
MIXED_BATCH = [(1, 1), (300, 1), (40, 40), (290, 75), (17, 0), (129, 2)]
BOTH_PRODUCTS = [torch.float32, torch.bfloat16]


def attend(
    query, key, value, scale, window=0, soft_cap=0.0, sinks=None, alibi_slopes=None, prefix=0
):
    """One sequence, one token at a time. Tensors are [tokens, heads, head size]."""
    group = query.shape[1] // key.shape[1]
    key, value = (each.double().repeat_interleave(group, dim=1) for each in (key, value))
    output = torch.empty_like(query, dtype=torch.float64)
    for i, position in enumerate(range(len(key) - len(query), len(key))):
        seen = torch.arange(
            max(0, position + 1 - window) if window else 0, max(position + 1, min(prefix, len(key)))
        )
        scores = (key[seen] * query[i].double()).sum(dim=-1) * scale
        if soft_cap:
            scores = soft_cap * (scores / soft_cap).tanh()
        if alibi_slopes is not None:
            scores += alibi_slopes * (seen - position)[:, None]
        total = scores.exp().sum(dim=0) + (0 if sinks is None else sinks.double().exp())
        output[i] = ((scores.exp() / total)[..., None] * value[seen]).sum(dim=0)
    return output


def rounds(dtype):
    """Whether this backend multiplies such a cache in bfloat16."""
    return dtype == torch.bfloat16 and load_backend().device.description == "avx512-bf16"


def check_attention(
    batch, heads, kv_heads, size, block_size=16, dtype=torch.float32, prefix=0, **options
):
    table_width = max(length for length, _ in batch) // block_size + 1
    table = torch.randperm(len(batch) * table_width, dtype=torch.int32).view(len(batch), -1)
    # Slots that no token of ours has written hold what a failed request may have left there.
    cache = torch.full((table.numel(), kv_heads, block_size, 2 * size), torch.nan, dtype=dtype)
    queries, expected, sizes = [], [], []
    for blocks, (length, count) in zip(table, batch, strict=True):
        key, value = torch.randn(2, length, kv_heads, size).to(dtype)
        positions = torch.arange(length)
        slots = blocks[positions // block_size] * block_size + positions % block_size
        ops.cache_write(key.flatten(1), value.flatten(1), cache, slots)
        queries.append((2 * torch.randn(count, heads, size)).to(dtype))
        expected.append(attend(queries[-1], key, value, size**-0.5, prefix=prefix, **options))
        if rounds(dtype):
            sizes.append(
                attend(queries[-1], key, value.abs(), size**-0.5, prefix=prefix, **options)
            )

    starts = torch.tensor([0, *accumulate(count for _, count in batch)], dtype=torch.int32)
    lengths = torch.tensor([length for length, _ in batch], dtype=torch.int32)
    query = strided(torch.cat(queries).flatten(1))
    if prefix:
        options["prefix_lens"] = torch.full_like(lengths, prefix)
    actual = ops.paged_attention(query, cache, table, starts, lengths, size**-0.5, **options)
    assert actual.dtype == dtype
    moved = torch.finfo(dtype).eps / 2 * torch.cat(sizes).flatten(1) if sizes else 0
    assert_rounded(actual, torch.cat(expected).flatten(1), 2e-5 + moved)


@pytest.mark.parametrize("dtype", BOTH_PRODUCTS)
@pytest.mark.parametrize("size", [6, 7, 16, 64, 80, 112, 256])
@pytest.mark.parametrize(("heads", "kv_heads"), [(2, 2), (6, 2), (7, 1)])
def test_head_shapes(heads, kv_heads, size, dtype):
    check_attention(MIXED_BATCH, heads, kv_heads, size, dtype=dtype)


def test_a_query_group_larger_than_a_tile():
    check_attention([(20, 3)], 71, 1, 8)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("block_size", [16, 32, 48, 256])
def test_cache_shapes(block_size, dtype):
    check_attention(MIXED_BATCH, 4, 2, 24, block_size, dtype)


@pytest.mark.parametrize(
    "options",
    [
        {"window": 1},
        {"window": 21},
        {"window": 128},
        {"soft_cap": 1.5},
        {"soft_cap": 50.0},
        {"sinks": torch.tensor([-2.0, 0.0, 1.0, 9.0])},
        {"alibi_slopes": torch.tensor([0.5, 0.1, 0.01, 0.0])},
        {"window": 40, "soft_cap": 3.0, "sinks": torch.ones(4), "alibi_slopes": torch.ones(4) / 8},
    ],
    ids="+".join,
)
@pytest.mark.parametrize("dtype", BOTH_PRODUCTS)
def test_score_options(options, dtype):
    check_attention(MIXED_BATCH, 4, 2, 32, dtype=dtype, **options)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_query_is_rounded_only_for_bfloat16_products_and_errors_do_not_add_up(dtype):
    query, (key, value) = 3 * torch.randn(60, 2, 64), torch.randn(2, 2000, 2, 64).to(dtype)
    cache = torch.zeros(125, 2, 16, 128, dtype=dtype)
    ops.cache_write(key, value + 5, cache, torch.arange(2000))
    sequence = torch.arange(125)[None], torch.tensor([0, 60]), torch.tensor([2000])
    actual = ops.paged_attention(query.flatten(1), cache, *(x.int() for x in sequence), 1 / 8)

    exact = attend(query.to(dtype) if rounds(dtype) else query, key, value + 5, 1 / 8)
    error = actual / exact.flatten(1) - 1
    assert error.abs().max() < (2**-9 if rounds(dtype) else 1e-5)
    assert error.mean().abs() < 1e-4


@pytest.mark.parametrize("options", [{}, {"window": 700, "sinks": torch.ones(4)}], ids="+".join)
def test_one_token_whose_keys_are_shared_among_threads(options, set_threads):
    set_threads(8)
    check_attention([(2000, 1), (3, 1), (1100, 2)], 4, 2, 24, **options)


@pytest.mark.parametrize("prefix", [1, 25, 260, 1000])
def test_a_prefix_that_every_query_sees(prefix):
    check_attention(MIXED_BATCH, 4, 2, 24, prefix=prefix)


@pytest.mark.parametrize("threads", [1, 8])
def test_cross_attention_with_more_queries_than_keys_or_no_keys(threads, set_threads):
    set_threads(threads)
    check_attention([(3, 70), (0, 5), (700, 1), (0, 1), (200, 210)], 4, 2, 24, prefix=700)


@pytest.mark.parametrize("size", [6, 64, 80])
def test_the_int8_cache_is_close_even_with_an_outlier_channel(size, backend, set_threads):
    key, value, query = torch.randn(3, 300, 2, size)
    key[..., 1] += 8
    cache = torch.full((10, 2, 32, 2 * size + 8), -1, dtype=torch.int8)  # Its scales are NaN.
    ops.int8_cache_write(key, value, cache, torch.arange(300))

    def last(count):
        sequence = torch.arange(10)[None], torch.tensor([0, count]), torch.tensor([300])
        rest = *(each.int() for each in sequence), size**-0.5
        return ops.int8_paged_attention(query[-count:].flatten(1), cache, *rest)

    whole = last(300)
    assert (whole - attend(query, key, value, size**-0.5).flatten(1)).abs().max() < 0.04
    for threads, count in ((1, 1), (7, 1), (2, 2), (3, 5), (2, 70)) * (backend.name == "cpu"):
        set_threads(threads)
        assert torch.equal(last(count), whole[-count:])


def test_no_queries():
    check_attention([(5, 0)], 2, 1, 8)


def test_cache_layout_and_skipped_slots():
    key, value = torch.randn(2, 2, 3 * 4)
    cache = torch.zeros(2, 3, 16, 8)
    ops.cache_write(key, value, cache, torch.tensor([-1, 16 + 5]))

    expected = torch.zeros(2, 3, 2 * 16 * 4)
    expected[1, :, 5:64:16] = key[1].view(3, 4)
    expected[1, :, 64 + 5 * 4 : 64 + 6 * 4] = value[1].view(3, 4)
    assert torch.equal(cache.flatten(2), expected)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("norm", [None, "before", "after"])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("size", "rotated"), [(64, 64), (80, 20), (6, 6)])
def test_rotary_cache_write(size, rotated, interleaved, norm, dtype):
    tokens = 37
    query, key, value = (
        torch.randn(tokens, 8 * size).to(dtype).split([4 * size] + [2 * size] * 2, 1)
    )
    angles = 7 * torch.rand(50, rotated // 2, dtype=torch.float64)
    cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1).float()
    positions, slots = torch.randint(50, (tokens,)), torch.randperm(48)[:tokens]
    norms = torch.randn(2, size).to(dtype) if norm else (None, None)

    def embed(x, weight):
        heads = x.double().reshape(tokens, -1, size)
        if norm == "before":
            heads = functional.rms_norm(heads, [size], weight.double(), 0.1)
        part = heads[..., :rotated]
        real, imaginary = (part[..., ::2], part[..., 1::2]) if interleaved else part.chunk(2, -1)
        turned = torch.complex(real, imaginary) * torch.exp(1j * angles[positions, None])
        real[:], imaginary[:] = turned.real, turned.imag
        if norm == "after":
            heads = functional.rms_norm(heads, [size], weight.double(), 0.1)
        return heads.flatten(1)

    cache, expected = torch.zeros(2, 3, 2, 16, 2 * size)
    arguments = cache, slots, positions, cos_sin, interleaved, *norms, 0.1, norm == "after"
    query_alone = ops.rotary_cache_write(query, None, None, *arguments)
    assert not cache.any()
    actual = ops.rotary_cache_write(query, key, value, *arguments)

    assert torch.equal(actual, query_alone)
    apart = (
        torch.stack([t.view(tokens, -1, size)] * 3, dim=2)[:, :, 1] for t in (query, key, value)
    )
    cache.zero_()
    assert torch.equal(actual, ops.rotary_cache_write(*apart, *arguments))
    assert_rounded(actual, embed(query, norms[0]), 1e-5)
    ops.cache_write(embed(key, norms[1]).float(), value, expected, slots)
    torch.testing.assert_close(cache, expected)
