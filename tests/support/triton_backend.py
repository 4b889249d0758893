"""Binds the Triton backend for one test. It needs neither vLLM nor the shared fixtures."""

import pytest
import torch

from vllm_backend_ops import conformance, registry
from vllm_backend_ops.op import OPS


@pytest.fixture(autouse=True)
def on_triton(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(registry, "_active_type", registry._active_type)
    before = [(op, op.kernel, op.has_kernel) for op in OPS.values()]
    yield registry.select_backend("triton")
    for op, kernel, has_kernel in before:
        op.kernel, op.has_kernel = kernel, has_kernel


def assert_conforms(op, cases):
    result = conformance.check("triton", op, cases)
    assert result.status == "pass", result.failure
