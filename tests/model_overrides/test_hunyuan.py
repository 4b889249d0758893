"""Hunyuan on one worker. tests/vllm_backend_plugin/test_parallel.py splits it."""

import json

import pytest
import torch
from vllm.engine.arg_utils import EngineArgs

from support.checkpoints import save_tiny
from support.engines import (
    assert_no_worse_than_plain_int8,
    engine,
    generate,
    largest_error,
    one_step,
    quantize,
    random_prompts,
    run_scored,
)
from support.hunyuan import EXPERTS, save_hunyuan
from vllm_backend_models.kv_sharing import stage_layers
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

        def observe(x, *_, gate_up_smooth, down_smooth, **__):
            rows.append(len(x))
            smooths.extend([*gate_up_smooth, *down_smooth])

        with ops.int8_experts.observed(observe):
            scored = run_scored(llm, random_prompts())
        # Any rounding sends a few tokens to another expert, and chance then decides the mean.
        assert_no_worse_than_plain_int8(scored, oracle, torch.median)
        assert max(rows) == 9
        assert all(smooth.std() > 0 for smooth in smooths[:16])  # calibration reached each

        with ops.rotary_cache_write.observed(lambda _, key, *__: written.append(key is not None)):
            generate(llm, [[5, 6]], max_tokens=1)
        functions, counts = one_step(llm, backend)
    assert written == [True, False] * 3
    assert functions.count("hunyuan_decoder_model_forward_base_pp") == 1
    assert functions.count("hunyuan_decoder_layer_forward_base") == 6
    fused = ("rms_norm_quant", "route", "int8_experts", "gated_activation_quant", "linear")
    assert [counts[name] for name in fused] == [6] * 5  # the only float linears are the routers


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
