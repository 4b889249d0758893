"""What the C++ kernels promise beyond their contracts."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support.op_calls import CALLED_OPS, int32, valid_calls
from vllm_backend_ops import ops

pytestmark = pytest.mark.usefixtures("cpu_backend")


def test_every_op_is_native(cpu_backend):
    assert set(cpu_backend.kernels) == set(ops.__all__)
    for name in CALLED_OPS:
        arguments = valid_calls()[name]
        with torch.profiler.profile() as profile:
            getattr(ops, name)(**arguments)
        torch_ops = {event.name for event in profile.events() if event.name.startswith("aten::")}
        assert torch_ops <= {"aten::empty", "aten::new_empty"}, name


def test_the_kernels_bring_no_openmp_runtime_beside_torchs():
    """In a process of its own, since some of vLLM's dependencies bundle one."""
    program = """
import torch, vllm_backend_ops
vllm_backend_ops.ops.linear(torch.ones(64, 64), torch.ones(64, 64))
print(open("/proc/self/maps").read())
"""
    maps = subprocess.check_output([sys.executable, "-c", program], text=True)
    mapped = {Path(line.split()[-1]) for line in maps.strip().splitlines()}
    assert [path.parts[-3] for path in mapped if "omp" in path.name] == ["torch"]


def test_a_team_that_is_smaller_than_was_asked_for_does_all_the_work():
    program = """
import torch, vllm_backend_ops
torch.set_num_threads(12)
print(vllm_backend_ops.ops.linear(torch.ones(300, 64), torch.ones(500, 64)).unique().tolist())
"""
    limited = os.environ | {"OMP_THREAD_LIMIT": "3"}
    assert subprocess.check_output([sys.executable, "-c", program], env=limited) == b"[64.0]\n"


DAMAGE = {
    "float64": lambda tensor: tensor.double(),
    "one more dimension": lambda tensor: tensor[None],
    "one column short": lambda tensor: tensor[..., :-1],
    "gaps between columns": lambda tensor: tensor.repeat_interleave(2, dim=-1)[..., ::2],
    "no memory": lambda tensor: tensor.to("meta"),
    "sparse": lambda tensor: tensor.to_sparse(),
}
# These set a size that no other argument has to match.
ANY_WIDTH = {
    ("activation", "x"),
    ("embedding", "token_ids"),
    ("embedding", "weight"),
    ("group_scaled_embedding", "token_ids"),
    ("int4_embedding", "token_ids"),
    ("int8_embedding", "token_ids"),
    ("int8_paged_attention", "block_table"),
    ("join_heads", "first"),
    ("join_heads", "second"),
    ("latent_attention", "block_table"),
    ("paged_attention", "block_table"),
    ("relative_attention", "block_table"),
    ("span_attention", "block_table"),
    ("token_logprobs", "token_ids"),
    ("gather_ranks", "x"),
    ("sum_ranks", "x"),
    ("zero_point_terms", "x"),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", CALLED_OPS)
def test_each_wrong_tensor_raises(name, damage):
    for parameter, value in valid_calls()[name].items():
        if not isinstance(value, torch.Tensor):
            continue
        if damage == "one column short" and (
            parameter == "logits" or (name, parameter) in ANY_WIDTH
        ):
            continue
        damaged = DAMAGE[damage](value)
        if damage == "gaps between columns" and damaged.is_contiguous():
            continue
        with pytest.raises(ValueError, match="must"):
            getattr(ops, name)(**valid_calls()[name] | {parameter: damaged})


def float_down(*shape):
    return {"down_format": "float", "down": [torch.ones(shape)]}


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("quantize", {"rotation": 3}, "power of two"),
        ("quantize", {"rotation": 32}, "divides the width 16"),
        ("quantize", {"rotation": 0}, "power of two"),
        ("rms_norm", {"residual": torch.ones(16).expand(3, 16)}, "must not overlap"),
        ("gated_activation", {"activation": "relu"}, "not relu"),
        ("linear", {"residual": torch.ones(2, 5)}, r"shape \[3, 5\], not \[2, 5\]"),
        ("int8_linear", {"weight": torch.ones(5, 16, dtype=torch.int8)}, "pack_int8_weight"),
        ("int8_linear", {"x": torch.ones(3, 2**17, dtype=torch.int8)}, "at most 131071"),
        ("embedding", {"token_ids": int32([5])}, "token_ids holds 5"),
        ("route", {"top_k": 11}, "from 1 to the 10 experts"),
        ("route", {"top_k": -1}, "from 1 to the 10 experts"),
        ("stacked_experts", {"expert_ids": int32([[0, 1], [2, 3], [4, 0]])}, "expert_ids holds 4"),
        ("stacked_experts", {"expert_ids": int32([[0, 1], [2, 3], [-1, 0]])}, "ids holds -1"),
        ("stacked_experts", float_down(3, 16, 8), r"down must have shape \[4, any, 8\]"),
        ("stacked_experts", float_down(4, 8, 8) | {"down_bias": None}, "as many outputs as x"),
        ("stacked_experts", {"down_format": "int3"}, "known format, not int3"),
        ("stacked_experts", {"down_format": "int8"}, "the 6 fields of int8"),
        ("stacked_experts", {"gate_up": []}, "at least one expert"),
        ("cache_write", {"slots": torch.tensor([0, 1, 64])}, "slots holds 64"),
        ("cache_write", {"slots": torch.tensor([0, 1, -2])}, "slots holds -2"),
        ("cache_write", {"kv_cache": torch.ones(8, 2, 8, 16)}, "multiple of 16"),
        ("rotary_cache_write", {"positions": torch.tensor([0, 1, 6])}, "positions holds 6"),
        ("rotary_cache_write", {"positions": torch.tensor([0, 1, -1])}, "positions holds -1"),
        ("rotary_cache_write", {"cos_sin": torch.ones(6, 10)}, "head size 8"),
        ("rotary_cache_write", {"value": None}, "together"),
        ("paged_attention", {"block_table": int32([[0, 4], [3, 2]])}, "block_table holds 4"),
        ("paged_attention", {"block_table": int32([[0, 1], [-1, 2]])}, "block_table holds -1"),
        ("paged_attention", {"seq_lens": int32([33, 2])}, "needs 3 blocks"),
        ("paged_attention", {"seq_lens": int32([20, 1])}, "less than its 2 queries"),
        ("paged_attention", {"query_starts": int32([0, 4, 3])}, "must rise"),
        ("paged_attention", {"query_starts": int32([0, 1, 2])}, "must rise"),
        ("paged_attention", {"window": -1}, "negative"),
        ("relative_attention", {"biases": torch.ones(4, 37)}, "seq_lens holds 20"),
        ("token_logprobs", {"token_ids": torch.full((3, 1), 10)}, "token_ids holds 10"),
        ("sum_ranks", {"rank": 2}, "one of the 2, not 2"),
        ("sum_ranks", {"x": torch.ones(1, 41)}, "from 1 to the 40 elements"),
        ("token_ranks", {"token_ids": torch.tensor([0, 1, -1])}, "token_ids holds -1"),
    ],
)
def test_wrong_calls_say_what_is_wrong(name, change, message):
    with pytest.raises(ValueError, match=message):
        getattr(ops, name)(**valid_calls()[name] | change)


def test_what_is_no_tensor_raises():
    with pytest.raises(TypeError, match=r"bias must be a torch\.Tensor"):
        ops.linear(torch.ones(1, 1), torch.ones(1, 1), [1.0])


@pytest.mark.parametrize("threads", [1, 3, 8, 9, 64, 70])
def test_a_token_gets_the_same_bits_in_any_batch_on_any_threads(threads, set_threads):
    tokens, cache = 300, torch.randn(19, 2, 16, 64).bfloat16()
    x, weight = torch.randn(tokens, 192), torch.randn(100, 192).bfloat16()
    packed, scales = ops.pack_int8_weight((40 * weight).to(torch.int8)), torch.rand(100)

    def compute(begin, end):
        batch = int32([range(19)]), int32([0, end - begin]), int32([end])
        attended = ops.paged_attention(x[begin:end], cache, *batch, 0.2, 150)
        quantized = ops.rms_norm_quant(attended, None, 1e-5, None, None, 64)
        return ops.int8_linear(*quantized, packed, scales, None, ops.linear(attended, weight))

    whole = compute(0, tokens)
    set_threads(threads)
    cuts = [0, 1, 3, 6, 130, 131, 299, 300]
    assert torch.equal(torch.cat(list(map(compute, cuts, cuts[1:]))), whole)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("heads", "size", "window"),
    [(1, 64, 0), (1, 80, 131), (5, 22, 0), (3, 128, 38), (17, 37, None)],
)
def test_attention_of_many_rows_gives_the_bits_of_one_token(heads, size, window, dtype):
    latent = window is None
    cache = torch.randn(7, 1, 48, size * (2 - latent)).to(dtype)
    query = 2 * torch.randn(301, heads * size)

    def attend(begin, end):
        batch = int32([range(7)]), int32([0, end - begin]), int32([end]), size**-0.5
        if latent:
            return ops.latent_attention(query[begin:end], cache, 21, *batch)
        return ops.paged_attention(query[begin:end], cache, *batch, window)

    one_by_one = torch.cat([attend(token, token + 1) for token in range(301)])
    for begin, end in ((0, 301), (5, 18), (120, 139), (127, 130), (250, 263), (93, 300)):
        assert torch.equal(attend(begin, end), one_by_one[begin:end])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (37, 49), (256, 320), (531, 130)])
def test_linears_of_many_rows_give_the_bits_of_one_row(inputs, outputs, dtype):
    x, residual = torch.randn(211, inputs), torch.randn(211, outputs)
    weight, bias = torch.randn(outputs, inputs).to(dtype), torch.randn(outputs).to(dtype)
    packed, scales = ops.pack_int8_weight((30 * weight).to(torch.int8)), torch.rand(outputs)

    def both(x, residual):
        quantized = ops.int8_linear(*ops.quantize(x), packed, scales, bias, residual)
        return torch.cat([ops.linear(x, weight, bias, residual), quantized], dim=1)

    one_by_one = torch.cat(list(map(both, x.split(1), residual.split(1))))
    for rows in (2, 3, 7, 16, 47, 48, 211):
        assert torch.equal(both(x[:rows], residual[:rows]), one_by_one[:rows])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
@pytest.mark.parametrize("size", [8, 40, 64])
def test_tokens_in_adjacent_slots_are_cached_as_they_are_alone(size, dtype):
    slots = torch.tensor([*range(69, 128), -1, -1, *range(48), 49, 48])
    key, value = torch.randn(2, len(slots), 3 * size)
    together, alone = torch.zeros(2, 4, 3, 32, 2 * size + 8 * (dtype == torch.int8), dtype=dtype)
    write = ops.int8_cache_write if dtype == torch.int8 else ops.cache_write
    write(key, value, together, slots)
    for one in map(slice, range(len(slots)), range(1, len(slots) + 1)):
        write(key[one], value[one], alone, slots[one])
    assert together.any()
    assert torch.equal(together, alone)
