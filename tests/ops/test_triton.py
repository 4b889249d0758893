"""The Triton kernels compile for a Hopper GPU. `ci/test triton` runs them, in the interpreter."""

import os

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from support.op_calls import valid_calls
from vllm_backend_ops.backends import triton as triton_backend
from vllm_backend_ops.backends.triton import launching
from vllm_backend_ops.registry import BackendError, load_backend

assert "TRITON_INTERPRET" not in os.environ, "the interpreter's kernels cannot be compiled"
KERNELS = triton_backend.backend_ops()


@pytest.fixture
def compiled(monkeypatch):
    """Each launch compiles, in place of running."""
    programs = []

    def compile_for_hopper(kernel, grid, **arguments):
        options = {n: arguments.pop(n) for n in ("num_warps", "num_stages") if n in arguments}
        fixed = {n: v for n, v in arguments.items() if n.isupper() or v is None}
        types = {
            n: "constexpr" if n in fixed else mangle_type(arguments[n]) for n in kernel.arg_names
        }
        source = ASTSource(kernel, types, fixed)
        programs.append(triton.compile(source, GPUTarget("cuda", 90, 32), options).asm)

    monkeypatch.setattr(launching, "launch", compile_for_hopper)
    return programs


@pytest.mark.parametrize("name", KERNELS)
def test_each_op_compiles_for_sm_90(name, compiled):
    changes = {"weight": torch.ones(5, 16, dtype=torch.int8)} if name == "int8_linear" else {}
    KERNELS[name](**valid_calls()[name] | changes)
    assert compiled[0]["cubin"]


def test_a_prefill_runs_on_the_tensor_cores(compiled):
    x, ones = torch.ones(2048, 4096, dtype=torch.bfloat16), torch.ones(4096)
    quantized = KERNELS["rms_norm_quant"](x, ones, 1e-5, None, ones, 64)
    KERNELS["int8_linear"](
        *quantized, torch.ones(4096, 4096, dtype=torch.int8), ones, None, x, x.dtype
    )
    assert ".s32.s8.s8" in compiled[1]["ptx"]
    assert "wgmma" in compiled[1]["ptx"]


def test_without_an_accelerator_it_says_what_to_do(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    with pytest.raises(BackendError, match="TRITON_INTERPRET=1"):
        load_backend("triton")
