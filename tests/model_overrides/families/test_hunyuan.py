"""Hunyuan on one worker. tests/vllm_backend_plugin/engine/test_parallel.py splits it."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from vllm.engine.arg_utils import EngineArgs

from support.checkpoints import save_tiny, update_config
from support.engines import (
    assert_identical,
    assert_no_worse_than_plain_int8,
    engine,
    generate,
    largest_error,
    one_step,
    quantize,
    random_prompts,
    run_scored,
    scores,
)
from support.hunyuan import EXPERTS, pack_projections, save_hunyuan
from support.int8_formats import rewrite_as_mlu
from support.rounding import assert_worst_routed_token_near_plain_int8
from vllm_backend_models.sharing_groups import stage_layers
from vllm_backend_ops import ops

LAYERS = 7  # so that the last group is short at every factor
BLOCK_BYTES = 32 * 2 * 2 * 32 * 4  # for one cache, in float32
MODELS = {
    "off": {"use_cla": False},
    "2": EXPERTS,
    "3": {"cla_share_factor": 3, "attention_bias": True, "tie_word_embeddings": False},
    "4": EXPERTS
    | {
        "cla_share_factor": 4,
        "use_qk_norm": False,
        "moe_topk": [2, 3, 1, 2, 2, 4, 2],
        "moe_intermediate_size": 40,
        "num_shared_expert": 2,
    },
}


@pytest.mark.parametrize("name", MODELS)
def test_float32_on_one_cache_for_each_group(name, tmp_path):
    oracle = save_hunyuan(tmp_path, num_hidden_layers=LAYERS, **MODELS[name])
    caches = -(-LAYERS // oracle.factor)
    options = {"dtype": "float32", "additional_config": {"mlp_chunk_tokens": 20}}
    # Too small for the four prompts at once.
    memory = {"kv_cache_memory_bytes": 6 * caches * BLOCK_BYTES, "max_model_len": 128}
    with engine(tmp_path, disable_log_stats=False, **options, **memory) as llm:
        assert llm.llm_engine.vllm_config.cache_config.num_gpu_blocks == 6
        scored = run_scored(llm, random_prompts((30, 90, 30, 1)), new_tokens=12)
        assert largest_error(scored, oracle) < 2e-3
        assert {m.name: m for m in llm.get_metrics()}["vllm:num_preemptions"].value > 0

        tokens, logprobs = scored[1]
        generate(llm, [tokens[:70]], max_tokens=1)
        (again,) = generate(llm, [tokens[:-1]], max_tokens=1, logprobs=-1, detokenize=False)
        assert again.num_cached_tokens >= 64
        for token, entry in again.outputs[0].logprobs[0].items():
            assert entry.logprob == pytest.approx(logprobs[-1, token].item(), abs=1e-6)


def test_the_same_memory_holds_twice_the_tokens(tmp_path):
    def capacity(**options):
        save_hunyuan(tmp_path, **options)
        with engine(tmp_path, kv_cache_memory_bytes=24 << 20) as llm:
            return llm.llm_engine.vllm_config.cache_config.kv_cache_size_tokens

    assert capacity() == 2 * capacity(use_cla=False) == 32_768


@pytest.mark.parametrize(
    ("model_type", "options"),
    [("hunyuan_v1_dense", {}), ("hunyuan_v1_moe", {"num_experts": 5, "moe_topk": [1, 2, 3]})],
)
def test_without_sharing_it_matches_transformers(model_type, options, tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 500.0, "alpha": 1000.0, "factor": 1.0}
    oracle = save_tiny(tmp_path, model_type, head_dim=16, rope_parameters=rope, **options)
    with engine(tmp_path, dtype="float32") as llm:
        assert largest_error(run_scored(llm, random_prompts()), oracle) < 2e-3


def test_int8_runs_on_the_fused_ops(tmp_path, backend):
    oracle = save_hunyuan(tmp_path, **EXPERTS | {"moe_topk": 2})
    options = {"enforce_eager": True, "additional_config": {"mlp_chunk_tokens": 9}}
    with engine(quantize(tmp_path, tmp_path / "int8"), **options) as llm:
        rows, smooths, written = [], [], []

        def observe(x, _ids, _weights, first_format, gate_up, second_format, down, *_):
            assert first_format == second_format == "int8"
            rows.append(len(x))
            smooths.extend([*gate_up[2], *down[2]])

        with ops.stacked_experts.observed(observe):
            scored = run_scored(llm, random_prompts())
        # Any rounding sends a few tokens to another expert, and chance then decides the mean.
        assert_no_worse_than_plain_int8(scored, oracle, torch.median)
        assert_worst_routed_token_near_plain_int8(llm, oracle, random_prompts([9] * 3))
        assert max(rows) == 9
        assert all(smooth.std() > 0 for smooth in smooths[:16])  # calibration reached each

        with ops.rotary_cache_write.observed(lambda _, key, *__: written.append(key is not None)):
            generate(llm, [[5, 6]], max_tokens=1)
        functions, counts = one_step(llm, backend)
    assert written == [True, False] * 3
    assert functions.count("hunyuan_decoder_model_forward_base_pp") == 1
    assert functions.count("hunyuan_decoder_layer_forward_base") == 6
    fused = ("rms_norm_quant", "route", "stacked_experts", "gated_activation_quant", "linear")
    assert [counts[name] for name in fused] == [6] * 5  # the only float linears are the routers


PACKABLE = EXPERTS | {"num_hidden_layers": 3, "num_attention_heads": 6, "attention_bias": True}


def test_packed_projections_in_float_and_converted_to_int8(tmp_path):
    oracle = save_hunyuan(apart := tmp_path / "apart", **PACKABLE)
    save_hunyuan(packed := tmp_path / "packed", **PACKABLE)
    pack_projections(packed)
    assert largest_error(scores(packed, random_prompts([3, 20]), dtype="float32"), oracle) < 2e-3

    converted, expected = (
        load_file(quantize(each, each / "int8", calibration_tokens=64) / "model-00001.safetensors")
        for each in (packed, apart)
    )
    torch.testing.assert_close(converted, expected, rtol=0, atol=0)


def test_packed_projections_that_are_stored_in_int8(tmp_path):
    save_hunyuan(apart := tmp_path / "apart", **PACKABLE)
    rewrite_as_mlu(apart, {"quant_mode": "SmoothQuant", "input_quant_method": "per_token"})
    pack_projections(packed := shutil.copytree(apart, tmp_path / "packed"))
    assert_identical(*(scores(each, random_prompts([3, 20])) for each in (packed, apart)))


def test_packed_projections_that_do_not_fit_the_heads(tmp_path):
    save_hunyuan(tmp_path, **PACKABLE)
    pack_projections(tmp_path)
    update_config(tmp_path, num_key_value_heads=3)
    with pytest.raises(ValueError, match=r"qkv_proj\.\w+ has the shape \[320.*does not divide"):
        scores(tmp_path)


@pytest.mark.parametrize(
    ("saved", "claimed", "message"),
    [
        ({"use_cla": False}, {"use_cla": True}, "layer 1 uses the keys and values of layer 0, but"),
        ({}, {"use_cla": False}, "layer 1 makes its own keys and values, but .* no k_proj"),
        ({}, {"cla_share_factor": 0}, "cla_share_factor must be a positive integer"),
    ],
)
def test_tensors_that_contradict_the_config(saved, claimed, message, tmp_path):
    save_hunyuan(tmp_path, **saved)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | claimed))
    with pytest.raises(ValueError, match=message), engine(tmp_path):
        pass


@pytest.mark.parametrize(
    ("layers", "factor", "partition", "starts"),
    [
        (6, 2, None, [0, 4]),
        (7, 3, None, [0, 3, 6]),
        (64, 2, None, [0, 22, 44]),
        (6, 4, None, [0, 2, 4]),  # fewer groups than stages
        (6, 2, "3,3", [0, 3]),
    ],
)
def test_stages_hold_whole_groups_by_default(layers, factor, partition, starts, monkeypatch):
    if partition:
        monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", partition)
    stages = [stage_layers(layers, factor, i, len(starts)) for i in range(len(starts))]
    assert stages == list(map(range, starts, [*starts[1:], layers]))


def test_a_stage_without_layers_is_refused(tmp_path, monkeypatch):
    save_hunyuan(tmp_path)
    monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", "4,0,2")
    with pytest.raises(ValueError, match="stage 1 would end where it starts, at layer 4 of 6"):
        EngineArgs(str(tmp_path), pipeline_parallel_size=3).create_engine_config()
