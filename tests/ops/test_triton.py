"""The Triton kernels compile for NVIDIA's GPUs. `ci/test triton` runs them, in the interpreter."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from support.op_calls import int32, valid_calls
from vllm_backend_ops.backends import triton as triton_backend
from vllm_backend_ops.backends.triton import launching, products
from vllm_backend_ops.backends.triton.launching import Chip
from vllm_backend_ops.conformance import product_cases
from vllm_backend_ops.conformance.draw import MAKERS, Draw, Unpacked
from vllm_backend_ops.registry import BackendError, load_backend

assert "TRITON_INTERPRET" not in os.environ, "the interpreter's kernels cannot be compiled"
KERNELS = triton_backend.backend_ops()
LAUNCH_OPTIONS = "num_warps", "num_stages", "enable_fp_fusion"
AMPERE = 80, Chip(108, 163 * 1024, runs_ptx=True)
ADA = 89, Chip(128, 99 * 1024, runs_ptx=True)
HOPPER = 90, Chip(132, 227 * 1024, runs_ptx=True)
GPUS = pytest.param(HOPPER, id="sm_90"), pytest.param(AMPERE, id="sm_80", marks=pytest.mark.slow)


def is_aligned(argument):
    value = argument.data_ptr() if isinstance(argument, torch.Tensor) else argument
    return isinstance(value, int) and value % 16 == 0


def is_fixed(kernel, name, value):
    """A launch compiles None and 1 into the kernel, as it does the constants."""
    varies = kernel.params[kernel.arg_names.index(name)].do_not_specialize
    return name.isupper() or value is None or (type(value) is int and value == 1 and not varies)


@pytest.fixture
def gpu():
    return HOPPER


@pytest.fixture
def compiled(gpu, monkeypatch):
    """Each launch compiles, in place of running. It must fit the GPU's shared memory."""
    programs, (capability, chip) = [], gpu

    def compile_only(kernel, grid, **arguments):
        options = {n: arguments.pop(n) for n in list(arguments) if n in LAUNCH_OPTIONS}
        assert arguments.keys() == set(kernel.arg_names)
        fixed = {n: v for n, v in arguments.items() if is_fixed(kernel, n, v)}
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
        programs.append(triton.compile(source, GPUTarget("cuda", capability, 32), options))
        assert programs[-1].metadata.shared <= chip.shared_bytes

    monkeypatch.setattr(launching, "launch", compile_only)
    monkeypatch.setattr(launching, "chip", lambda _: chip)
    return programs


def linear(kind, tokens, width=4096):
    x, ones = torch.empty(tokens, width, dtype=torch.int8), torch.ones(width)
    if kind == "int8":
        KERNELS["int8_linear"](x, torch.ones(tokens), x.new_empty(width, width), ones)
    elif kind == "int4":
        panels, tables = x.new_empty(width // 16, width // 32 * 272), x.new_empty(4096)
        KERNELS["int4_linear"](x, torch.ones(tokens), panels, ones, tables)
    else:
        KERNELS["linear"](x.float(), x.new_empty(width, width, dtype=getattr(torch, kind)))


def attention(tokens, dtype=torch.bfloat16, size=128):
    width = 2 * size + 8 * (dtype == torch.int8)
    query, cache = torch.empty(tokens, 32 * size), torch.empty(2, 8, 16, width, dtype=dtype)
    sequence = int32([[0] * 256]), int32([0, tokens]), int32([4096])
    KERNELS["paged_attention"](query, cache, *sequence, 0.1)


def experts(kind, tokens, width=512):
    def stacked(outputs):
        if kind == "float":
            return [torch.empty(8, outputs, width, dtype=torch.bfloat16)]
        common = torch.ones(8, outputs), torch.ones(8, width), int32([64] * 8)
        if kind == "int8":
            return [torch.empty(8, outputs, width, dtype=torch.int8), *common, None, None]
        panels = torch.empty(8, outputs // 16, width // 32 * 272, dtype=torch.int8)
        return [panels, *common, panels.new_empty(8, 4096), int32([0] * 8)]

    x, chosen = torch.empty(tokens, width), (int32([[0, 1]] * tokens), torch.ones(tokens, 2))
    KERNELS["stacked_experts"](x, *chosen, kind, stacked(2 * width), kind, stacked(width), "silu")


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("name", sorted(KERNELS.keys() - {"pack_int8_weight"}))
def test_each_op_compiles(name, compiled):
    changes = {
        "int8_linear": {"weight": torch.ones(5, 16, dtype=torch.int8)},
        "int8_embedding": {"weight": torch.ones(5, 16, dtype=torch.int8)},
        "stacked_experts": {"down_format": "float", "down": [torch.ones(4, 16, 8)]},
        "paged_attention": {"window": 7, "soft_cap": 2.0},
    }
    KERNELS[name](**valid_calls()[name] | changes.get(name, {}))
    assert compiled
    assert all(each.asm["cubin"] for each in compiled)


@pytest.mark.slow
@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("name", sorted(KERNELS.keys() - {"pack_int8_weight"}))
def test_the_conformance_cases_compile(name, compiled, monkeypatch):
    """They have every dtype, sizes of 1, and options that are left out."""
    monkeypatch.setattr(product_cases, "FORMATS", ["float", "int4"])
    for seed in (0, 1, 2, 4):
        arguments = MAKERS[name](Draw(seed)).arguments
        KERNELS[name](**{n: v.weight if type(v) is Unpacked else v for n, v in arguments.items()})
    assert compiled


@pytest.mark.slow
@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("tokens", [1, 16, 2048])
@pytest.mark.parametrize("kind", ["float", "int8", "int4"])
def test_experts_compile(kind, tokens, compiled):
    experts(kind, tokens)
    assert [each.name for each in compiled].count("linear_kernel") == 2


@pytest.mark.slow
@pytest.mark.parametrize("gpu", [*GPUS, pytest.param(ADA, id="sm_89")])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int8], ids=str)
@pytest.mark.parametrize(("tokens", "size"), [(1, 128), (2048, 64), (2048, 256), (2048, 512)])
def test_attention_fits_with_each_head_size(tokens, size, dtype, compiled):
    attention(tokens, dtype, size)
    assert len(compiled) == (2 if tokens == 1 else 1)


@pytest.mark.parametrize(
    ("kind", "types"),
    [
        ("int8", ".s32.s8.s8"),
        pytest.param("int4", ".s32.s8.s8", marks=pytest.mark.slow),
        pytest.param("bfloat16", ".f32.bf16.bf16", marks=pytest.mark.slow),
    ],
)
def test_a_prefill_runs_on_the_tensor_cores(kind, types, compiled):
    linear(kind, 2048)
    assert types in compiled[0].asm["ptx"]
    assert "wgmma" in compiled[0].asm["ptx"]


def test_a_narrow_linear_adds_its_residual_last_as_a_wide_one_does(compiled):
    """Otherwise a token's sums would have another order in a tile that takes it in one step."""
    x, weight = torch.ones(4, 64), torch.ones(64, 64, dtype=torch.bfloat16)
    KERNELS["linear"](x, weight, None, x)
    (start,) = re.findall(r"tt\.dot %[\w#]+, %[\w#]+, (%[\w#]+)", code := compiled[0].asm["ttir"])
    assert f"{start} = arith.constant dense<0.0" in code


def test_one_token_keeps_4_bit_weights_out_of_shared_memory(compiled):
    linear("int4", 1)
    assert "dp4a" in compiled[0].asm["ptx"]
    assert compiled[0].metadata.shared <= 1024


def test_the_rotation_keeps_a_row_out_of_shared_memory(compiled):
    x, ones = torch.ones(1, 4096, dtype=torch.bfloat16), torch.ones(4096)
    KERNELS["rms_norm_quant"](x, ones, 1e-5, None, ones, 64)
    assert compiled[0].metadata.shared < 256


@pytest.mark.parametrize("gpu", [(90, Chip(60, 64 * 1024, runs_ptx=False))], ids=["64 KiB"])
@pytest.mark.parametrize("tile", products.TILES, ids=str)
@pytest.mark.parametrize(
    "kind",
    ["int8", *(pytest.param(k, marks=pytest.mark.slow) for k in ("int4", "bfloat16", "float32"))],
)
def test_each_tile_fits_a_chip_with_little_shared_memory(kind, tile, compiled, monkeypatch):
    monkeypatch.setattr(products, "choose_tile", lambda *_: tile)
    linear(kind, 256)
    assert compiled[0].metadata.shared <= 64 * 1024


@pytest.mark.parametrize("tokens", [1, 16, 33, 64, 256, 2048])
@pytest.mark.parametrize("outputs", [4096, 6144, 28672])
def test_the_tile_leaves_few_processors_idle(tokens, outputs):
    tile = products.choose_tile(tokens, outputs, 132)
    assert launching.cdiv(tokens, tile.rows) * launching.cdiv(outputs, tile.cols) >= 90


def test_without_an_accelerator_it_says_what_to_do(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    with pytest.raises(BackendError, match="TRITON_INTERPRET=1"):
        load_backend("triton")


@pytest.mark.slow
@pytest.mark.parametrize(
    "tests",
    [
        "test_conformance.py -k conforms",
        "test_triton_kernels.py -m slow",
        "test_triton_engine.py -m slow",
    ],
)
def test_the_slow_tests_pass_in_the_interpreter(tests):
    """Triton chooses its interpreter as it is imported, so they need a process of their own."""
    environment = os.environ | {"VBP_BACKEND": "triton", "TRITON_INTERPRET": "1"}
    command = [sys.executable, "-m", "pytest", "-q", *tests.split()]
    subprocess.run(command, cwd=Path(__file__).parent, env=environment, check=True)
