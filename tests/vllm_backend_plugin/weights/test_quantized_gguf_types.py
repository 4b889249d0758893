"""GGUF's NVFP4, floats that are fused with quantized projections, and each type's memory."""

import json

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from vllm.engine.arg_utils import EngineArgs

from support.engines import (
    assert_decoding_is_replayed,
    assert_identical,
    engine,
    one_step,
    random_prompts,
    run_scored,
    scores,
    token_kl,
)
from support.gguf_models import (
    ORIGINALS,
    dequantized_llama,
    fixture,
    options_and_oracle,
    rewritten,
    stored_weights,
    weights_of,
)
from support.repacked import FIXTURES as CHECKPOINTS
from support.repacked import library_weights, oracle_of, rounding_linear
from support.rounding import assert_rounds_as
from vllm_backend_models.gguf.blocks import QUANTIZED_TYPES, STORED_TYPES, repacked_bytes
from vllm_backend_ops.formats.grouped_rows import Layout
from vllm_backend_plugin import cli
from vllm_backend_plugin.startup.arguments import checked_config
from vllm_backend_plugin.weights.sources.files import open_shard

FIXTURES = CHECKPOINTS.with_name("gguf-types")
MIXED = FIXTURES / "floats-beside-Q8_0.gguf"
NVFP4 = "modelopt-nvfp4", "nvfp4-experts"
PROMPTS = random_prompts(range(1, 9))
WORST_KL = 0.004
slow = pytest.mark.slow


@pytest.mark.parametrize("name", NVFP4)
def test_nvfp4_has_the_weights_of_the_checkpoint_that_it_was_converted_from(name):
    stored = dict(stored_weights(FIXTURES / f"{name}.gguf"))
    expected = library_weights(CHECKPOINTS / name)
    assert len(expected) >= 7
    for module, weight in expected.items():
        assert torch.equal(stored[f"{module}.weight"], weight), module


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=slow)])
@pytest.mark.parametrize("name", [pytest.param(NVFP4[0], marks=slow), NVFP4[1]])
def test_nvfp4_answers_as_that_checkpoint(name, ranks):
    options = {"dtype": "float32", "tensor_parallel_size": ranks}
    # The converter drops this, and the published models have it on.
    options["hf_overrides"] = {"norm_topk_prob": False} if "experts" in name else {}
    scored = scores(FIXTURES / f"{name}.gguf", PROMPTS, **options)
    assert_rounds_as(scored, oracle_of(CHECKPOINTS / name, ranks))


def test_a_scale_that_does_not_fit_its_weight_is_refused(tmp_path):
    source, two = FIXTURES / "nvfp4-experts.gguf", (np.ones(2, np.float32), Type.F32)
    path = rewritten(source, tmp_path / "model.gguf", tensors={"blk.0.ffn_up_exps.scale": two})
    with pytest.raises(ValueError, match=r"ffn_up_exps\.scale does not fit"):
        checked_config(EngineArgs(str(path)))


def test_a_scale_beside_another_type_is_not_passed_over(tmp_path):
    scale = {"blk.0.attn_q.scale": (np.full(1, 2, np.float32), Type.F32)}
    with pytest.raises(ValueError, match=r"no place for blk\.0\.attn_q\.scale"):
        checked_config(EngineArgs(str(rewritten(MIXED, tmp_path / "model.gguf", tensors=scale))))


def test_gemma4s_factor_for_each_expert_is_applied_once_to_nvfp4(tmp_path):
    """The converter folds it into the scale of the down projection, which has the same name."""
    source, name = fixture("gemma4-moe"), "blk.0.ffn_down_exps"
    tensors = {each.name: each for each in gguf.GGUFReader(source).tensors}
    inputs, outputs, experts = map(int, tensors[f"{name}.weight"].shape)
    blocks = np.random.default_rng(0).integers(0, 127, (experts, outputs, inputs // 64 * 36))
    changed = {f"{name}.weight": (blocks := blocks.astype(np.uint8), Type.NVFP4)}
    stored = dict(stored_weights(rewritten(source, tmp_path / "model.gguf", tensors=changed)))
    expected = gguf.dequantize(blocks, Type.NVFP4) * tensors[f"{name}.scale"].data[:, None, None]
    actual = [stored[f"model.layers.0.experts.{i}.down_proj.weight"] for i in range(experts)]
    torch.testing.assert_close(torch.stack(actual), torch.tensor(expected), rtol=2**-22, atol=0)
    assert stored["model.layers.0.router.per_expert_scale"].tolist() == [1] * experts


def mixed_oracle(ranks=1):
    """Only the linears in Q8_0 round their inputs. So does the tied head."""
    oracle = dequantized_llama(MIXED, ORIGINALS["llama"].config()).double()
    floats = "0.self_attn.v_proj", "0.mlp.gate_proj", "1.self_attn.k_proj"
    for name, layer in list(oracle.named_modules()):
        if isinstance(layer, torch.nn.Linear) and not name.endswith(floats):
            shares = ranks if name.endswith(("o_proj", "down_proj")) else 1
            oracle.set_submodule(name, rounding_linear(layer.weight, layer.bias, ranks=shares))
    return oracle


def test_floats_beside_q8_0_keep_their_weights_and_run_fused(backend):
    types = {each.tensor_type for each in gguf.GGUFReader(MIXED).tensors if len(each.shape) > 1}
    assert types == {Type.Q8_0, Type.BF16, Type.F16, Type.F32}
    expected = weights_of(dequantized_llama(MIXED, ORIGINALS["llama"].config()))
    assert all(torch.equal(each.float(), expected[name]) for name, each in stored_weights(MIXED))
    with engine(MIXED, dtype="float32") as llm:
        counts, scored = one_step(llm, backend)[1], run_scored(llm, PROMPTS)
        assert_decoding_is_replayed(llm, backend)
        assert_identical(run_scored(llm, PROMPTS[-1:]), scored[-1:])
    assert [counts["linear"], counts["group_scaled_linear"]] == [0, 9]
    assert token_kl(scored, mixed_oracle()).max() < WORST_KL


@slow
def test_floats_beside_q8_0_on_two_ranks_and_in_a_later_start():
    first, second = (scores(MIXED, PROMPTS, dtype="float32", tensor_parallel_size=2) for _ in "12")
    assert token_kl(first, mixed_oracle(ranks=2)).max() < WORST_KL
    assert_identical(first, second)


def with_floats(name, tensor, tmp_path):
    """Copies a family's file, with a tensor of its first layer in F16, which holds it exactly."""
    tensors = {each.name: each for each in gguf.GGUFReader(fixture(name)).tensors}
    stored = tensors[f"blk.0.{tensor}.weight"]
    floats = gguf.dequantize(stored.data, stored.tensor_type).astype(np.float16), Type.F16
    return rewritten(fixture(name), tmp_path / "model.gguf", tensors={stored.name: floats})


def leave_inputs_unrounded(linear, is_float):
    """Undoes the oracle's rounding for the outputs whose index `is_float`."""
    rows, given = is_float(torch.arange(linear.out_features)), []
    linear.register_forward_pre_hook(lambda _, inputs: given.extend(inputs), prepend=True)
    linear.register_forward_hook(lambda *args: linear.forward(given.pop()).where(rows, args[2]))


def every(rows):
    return rows >= 0


# A family and a tensor of its first layer; and the oracle's linear, with the rows that are those.
IN_FLOATS = {
    ("qwen3-next", "attn_gate"): ("linear_attn.in_proj_qkvz", lambda rows: rows % 224 >= 128),
    ("qwen3.5-moe", "attn_gate"): ("linear_attn.in_proj_z", every),
    ("qwen3.5-moe", "ssm_alpha"): ("linear_attn.in_proj_a", every),
    ("deepseek-v3", "attn_kv_a_mqa"): ("self_attn.kv_a_proj_with_mqa", every),
    ("granite4", "ffn_up"): ("shared_mlp.input_linear", lambda rows: rows >= 64),
    ("lfm2", "ffn_gate"): ("feed_forward.w1", every),
    ("qwen3-moe", "ffn_gate_exps"): (None, None),  # The oracle's experts round all their inputs.
}


@pytest.mark.parametrize(("name", "tensor"), IN_FLOATS)
def test_each_kind_of_fused_linear_takes_floats(name, tensor, tmp_path):
    path, expected = with_floats(name, tensor, tmp_path), weights_of(ORIGINALS[name].model())
    assert all(torch.equal(each.float(), expected[own]) for own, each in stored_weights(path))
    assert any(layout.has_floats for layout in row_layouts(path))


@slow
@pytest.mark.parametrize(("name", "tensor"), IN_FLOATS)
def test_each_kind_of_fused_linear_runs_with_floats(name, tensor, tmp_path):
    options, oracle = options_and_oracle(ORIGINALS[name])
    module, is_float = IN_FLOATS[name, tensor]
    if module:
        leave_inputs_unrounded(oracle.get_submodule(f"model.layers.0.{module}"), is_float)
    assert token_kl(scores(with_floats(name, tensor, tmp_path), **options), oracle).max() < WORST_KL


def row_layouts(path):
    shard = open_shard(path)
    matrices = (shard.get_tensor(name) for name in shard.headers() if name.endswith(".qweight"))
    return [Layout.of(row) for rows in matrices for row in rows]


@pytest.mark.parametrize("kind", ["NVFP4", "mixed", "joined"])
def test_doctor_counts_what_the_rows_hold(kind, tmp_path, capsys):
    paths = {"NVFP4": FIXTURES / "nvfp4-experts.gguf", "mixed": MIXED}
    path = paths.get(kind) or with_floats("qwen3-next", "attn_gate", tmp_path)
    assert cli.run(["doctor", "--json", str(path)]) == 0
    printed = capsys.readouterr().out
    counted = json.loads(printed[printed.index("{\n") :])["model"]["weight_bytes"]
    headers = open_shard(path).headers()
    floats = sum(2 * np.prod(x["shape"]) for name, x in headers.items() if x["dtype"] != "U8")
    held = floats + sum(layout.blocks * layout.block_bytes for layout in row_layouts(path))
    # The rows of a joined matrix are counted at their mean size, rounded up.
    assert 0 <= counted - held < (2 * 448 if kind == "joined" else 1)


@pytest.mark.parametrize("type_name", QUANTIZED_TYPES)
def test_a_type_takes_little_more_memory_than_disk(type_name):
    span, size = next(sizes for name, *sizes in STORED_TYPES.values() if name == type_name)
    bits = 8 * size / span
    most = 1.08 if bits > 4 else 1.37 if bits > 3 else 1.55
    assert repacked_bytes(type_name, 2048) <= most * (2048 // span * size)
