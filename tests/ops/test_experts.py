"""Routing and experts, against float64, one token and one choice at a time."""

import ctypes
import mmap

import pytest
import torch
from torch.nn import functional

from support.numerics import FLOATS, assert_rounded, strided
from vllm_backend_ops import ops

# Tokens, width, inner width, experts, choices.
SHAPES = [(9, 96, 40, 64, 8), (150, 64, 72, 4, 2)]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize(("experts", "top_k"), [(1, 1), (16, 1), (7, 7), (130, 8)])
def test_route(experts, top_k, renormalize, dtype):
    logits = strided((8 * torch.randn(70, experts)).round().div(2).to(dtype))  # with many ties
    ids, weights = ops.route(logits, top_k, renormalize)
    assert (ids.dtype, weights.dtype) == (torch.int32, torch.float32)
    for row, chosen, actual in zip(logits.double(), ids.tolist(), weights, strict=True):
        assert chosen == sorted(range(experts), key=lambda i: -row[i])[:top_k]
        exact = row[chosen].exp() / (row[chosen] if renormalize else row).exp().sum()
        assert_rounded(actual, exact, 1e-6)


def test_logits_that_are_not_finite_still_give_distinct_experts():
    logits = torch.tensor([[torch.nan] * 4, [0, torch.nan, torch.inf, -torch.inf]])
    assert ops.route(logits, 4, True)[0].sort().values.tolist() == [[0, 1, 2, 3]] * 2


def choices(tokens, experts, top_k):
    ids = torch.rand(tokens, experts).argsort()[:, :top_k]
    return ids.int(), torch.rand(tokens, top_k)


def mixed(expert, x, ids, weights, residual):
    exact = residual.double()
    for token, row in enumerate(x):
        for index, weight in zip(ids[token].tolist(), weights[token], strict=True):
            exact[token] += weight * expert(index, row).double()
    return exact


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("tokens", "width", "inner", "experts", "top_k"), SHAPES)
def test_experts(tokens, width, inner, experts, top_k, dtype, backend):
    x, residual = (strided(each) for each in torch.randn(2, tokens, width).to(dtype))
    gate_up = (torch.randn(experts, 2 * inner, width) / width**0.5).to(dtype)
    down = (torch.randn(experts, width, inner) / inner**0.5).to(dtype)
    biases = torch.randn(experts, 2 * inner), torch.randn(experts, width)
    chosen = choices(tokens, experts, top_k)

    def activated(index, row):
        gate, up = (gate_up[index].double() @ row.double() + biases[0][index]).chunk(2)
        return functional.silu(gate) * up

    def expert(index, row):
        return down[index].double() @ activated(index, row) + biases[1][index]

    def rounding(index, row):
        """How far the output can move when each of `down`'s inputs goes to bfloat16."""
        return down[index].double().abs() @ activated(index, row).abs() * 2**-8

    stacks = "float", [gate_up], "float", [down]
    actual, error = ops.stacked_experts(x, *chosen, *stacks, "silu", *biases, residual), 2e-5
    if dtype == torch.bfloat16 and backend.device.description == "avx512-bf16":
        error += mixed(rounding, x, *chosen, torch.zeros_like(residual))
    assert actual.dtype == dtype
    assert_rounded(actual, mixed(expert, x, *chosen, residual), error)


def test_only_the_chosen_experts_are_read():
    experts, width = 8, 256
    pages = mmap.mmap(-1, experts * 3 * width * width * 4)
    pages.madvise(mmap.MADV_NOHUGEPAGE)
    weights = torch.frombuffer(pages, dtype=torch.float32).view(experts, 3 * width, width)
    gate_up, down = weights.split([2 * width, width], dim=1)
    ids = torch.tensor([[1, 6], [6, 4]], dtype=torch.int32)

    stacks = "float", [gate_up], "float", [down]
    ops.stacked_experts(torch.ones(2, width), ids, torch.ones(2, 2), *stacks, "silu")

    touched = torch.zeros(experts, len(pages) // experts // mmap.PAGESIZE, dtype=torch.uint8)
    arguments = weights.data_ptr(), len(pages), touched.data_ptr()
    assert ctypes.CDLL(None).mincore(*map(ctypes.c_void_p, arguments)) == 0
    assert touched.any(dim=1).nonzero().flatten().tolist() == [1, 4, 6]
