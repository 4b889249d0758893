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
from vllm_backend_ops.backends.triton import launching, linear
from vllm_backend_ops.registry import BackendError, load_backend

assert "TRITON_INTERPRET" not in os.environ, "the interpreter's kernels cannot be compiled"
KERNELS = triton_backend.backend_ops()


def is_aligned(argument):
    value = argument.data_ptr() if isinstance(argument, torch.Tensor) else argument
    return isinstance(value, int) and value % 16 == 0


def int8_linear(tokens):
    x, weight = (torch.empty(rows, 4096, dtype=torch.int8) for rows in (tokens, 4096))
    linear.int8_linear(x, torch.ones(tokens), weight, torch.ones(4096), out_dtype=torch.bfloat16)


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
        # A launch tells the compiler what is aligned. Without that, no load is wide or pipelined.
        aligned = {
            (index,): [["tt.divisibility", 16]]
            for index, name in enumerate(kernel.arg_names)
            if name not in fixed and not kernel.params[index].do_not_specialize
            if is_aligned(arguments[name])
        }
        source = ASTSource(kernel, types, fixed, aligned)
        programs.append(triton.compile(source, GPUTarget("cuda", 90, 32), options))

    monkeypatch.setattr(launching, "launch", compile_for_hopper)
    return programs


@pytest.mark.parametrize("name", sorted(KERNELS))
def test_each_op_compiles_for_sm_90(name, compiled):
    changes = {"weight": torch.ones(5, 16, dtype=torch.int8)} if name == "int8_linear" else {}
    KERNELS[name](**valid_calls()[name] | changes)
    assert compiled[0].asm["cubin"]


def test_a_prefill_runs_on_the_tensor_cores(compiled):
    x, ones = torch.ones(2048, 4096, dtype=torch.bfloat16), torch.ones(4096)
    quantized = KERNELS["rms_norm_quant"](x, ones, 1e-5, None, ones, 64)
    KERNELS["int8_linear"](
        *quantized, torch.ones(4096, 4096, dtype=torch.int8), ones, None, x, x.dtype
    )
    assert ".s32.s8.s8" in compiled[1].asm["ptx"]
    assert "wgmma" in compiled[1].asm["ptx"]


def test_the_rotation_keeps_a_row_out_of_shared_memory(compiled):
    x, ones = torch.ones(1, 4096, dtype=torch.bfloat16), torch.ones(4096)
    KERNELS["rms_norm_quant"](x, ones, 1e-5, None, ones, 64)
    assert compiled[0].metadata.shared < 256


@pytest.mark.parametrize("tile", linear.TILES, ids=str)
def test_each_tile_fits_a_chip_with_little_shared_memory(tile, compiled, monkeypatch):
    chip = launching.Chip(processors=60, shared_bytes=64 * 1024)
    monkeypatch.setattr(launching, "chip", lambda _: chip)
    monkeypatch.setattr(linear, "choose_tile", lambda *_: tile)
    int8_linear(256)
    assert compiled[0].metadata.shared <= chip.shared_bytes


@pytest.mark.parametrize("tokens", [1, 16, 33, 64, 256, 2048])
@pytest.mark.parametrize("outputs", [4096, 6144, 28672])
def test_the_tile_leaves_few_processors_idle(tokens, outputs):
    tile = linear.choose_tile(tokens, outputs, 132)
    assert launching.cdiv(tokens, tile.rows) * launching.cdiv(outputs, tile.cols) >= 90


def test_without_an_accelerator_it_says_what_to_do(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    with pytest.raises(BackendError, match="TRITON_INTERPRET=1"):
        load_backend("triton")
