"""The suite that vendors get, on the backend under test, and on kernels made wrong."""

import pytest
import torch

from vllm_backend_ops import Device, conformance, ops
from vllm_backend_ops.registry import Backend


@pytest.mark.parametrize("op", conformance.OP_NAMES)
def test_the_backend_conforms(backend, op):
    result = conformance.check(backend, op, cases=30 if backend.name == "triton" else 100)
    assert result.status == ("pass" if op in backend.kernels else "falls back"), result.failure


def saturating(x, x_scales, weight, weight_scales, bias=None, residual=None, out_dtype=None):
    """Sums neighbouring products in 16 bits, as a careless use of vpmaddubsw does."""
    products = torch.nn.functional.pad(x.int()[:, None] * weight.int(), (0, x.shape[1] % 2))
    sums = products.unflatten(-1, (-1, 2)).sum(dim=-1).clamp(-(2**15), 2**15 - 1).sum(dim=-1)
    addends = (each.float() for each in (bias, residual) if each is not None)
    return (sums * x_scales[:, None] * weight_scales + sum(addends)).to(out_dtype)


def changed(op, **changes):
    def kernel(**arguments):
        new = {name: change(arguments.get(name)) for name, change in changes.items()}
        return op.reference(**arguments | new)

    return kernel


def truncating(x, smooth, rotation):
    values, scales = ops.quantize.reference(x, smooth, rotation)
    return values - (values.sign() * (torch.rand(values.shape) < 0.5)).to(torch.int8), scales


def scribbling(x, activation):
    y = ops.activation.reference(x, activation)
    x.zero_()
    return y


WRONG = {
    "saturating int8": ("int8_linear", saturating),
    "a dropped bias": ("linear", changed(ops.linear, bias=lambda _: None)),
    "a window one too wide": (
        "paged_attention",
        changed(ops.paged_attention, window=lambda w: w + 1 if w else 0),
    ),
    "a mask one key short": (
        "paged_attention",
        changed(ops.paged_attention, prefix_lens=lambda p: p if p is None else p - 1),
    ),
    "rounding towards zero": ("quantize", truncating),
    "16-bit products": ("linear", changed(ops.linear, weight=torch.Tensor.bfloat16)),
    "a residual that is not stored": (
        "rms_norm",
        changed(ops.rms_norm, residual=lambda r: r if r is None else r.clone()),
    ),
    "a state that is never dropped": ("rg_lru", changed(ops.rg_lru, seq_lens=lambda n: n + 1)),
    "NaN that is hidden": ("rms_norm", changed(ops.rms_norm, x=lambda x: x.nan_to_num(0, 0, 0))),
    "an input that is overwritten": ("activation", scribbling),
    "only contiguous rows": (
        "scaled_add",
        changed(ops.scaled_add, x=lambda x: x.view(-1).view_as(x)),
    ),
}


@pytest.mark.parametrize("fault", WRONG)
def test_it_catches(fault):
    op, kernel = WRONG[fault]
    result = conformance.check(Backend("wrong", Device("a test"), {op: kernel}), op)
    assert result.status == "fail"
    assert result.failure.startswith("case ")
    assert "raised" not in result.failure or fault == "only contiguous rows"
