"""Models that no family describes keep vLLM's forward, and still run on our ops."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.checkpoints import save_tiny
from support.engines import (
    assert_no_worse_than_plain_int8,
    counted_ops,
    engine,
    largest_error,
    quantize,
    random_prompts,
    run_scored,
)
from support.families import of_transformers, with_outliers

NO_GROUPS = {"num_key_value_heads": 4}
OLMOE = {"num_experts": 20, "num_experts_per_tok": 2}
FALCON_H1 = {"mamba_d_ssm": 128, "mamba_n_heads": 4, "mamba_d_state": 16, "mamba_n_groups": 2}
FALCON_H1 |= {"ssm_multipliers": [0.5, 1.0, 1.5, 0.7, 1.2], "mamba_rms_norm": True}
FALCON_H1 |= {"mamba_norm_before_gate": False}


@pytest.mark.parametrize(
    ("model_type", "options", "cause", "own_ops"),
    [
        ("gpt2", NO_GROUPS, "no family describes it", {"layer_norm"}),
        ("bloom", NO_GROUPS, "no family describes it", set()),  # ALiBi
        ("olmoe", OLMOE, "no family describes it", {"rms_norm", "route", "experts in float"}),
        ("falcon_h1", FALCON_H1, "no family describes it", {"causal_conv", "selective_scan"}),
        ("phi", {"qk_layernorm": True}, "its family has no role for layers.0.self_attn.q_", set()),
        ("llama", {"hidden_act": "relu"}, "there is no fused op for the activation", {"rms_norm"}),
    ],
    ids=["gpt2", "bloom", "olmoe", "falcon-h1", "phi with normed queries", "llama with relu"],
)
def test_float32(model_type, options, cause, own_ops, tmp_path, backend, plugin_log):
    oracle = save_tiny(tmp_path, model_type, **options)
    with (
        engine(tmp_path, dtype="float32", max_model_len=256) as llm,
        counted_ops(backend) as counts,
    ):
        assert largest_error(run_scored(llm, random_prompts()), oracle) < 2e-3
    assert set(counts) >= {"linear", "cache_write", "paged_attention"} | own_ops
    assert f"keeps vLLM's forward, on the plugin's ops, because {cause}" in plugin_log.text


def test_coheres_window_is_as_wide_as_in_transformers(tmp_path):
    layers = ["sliding_attention", "sliding_attention", "full_attention"]
    oracle = save_tiny(tmp_path, "cohere2", sliding_window=4, layer_types=layers, logit_scale=1.0)
    with engine(tmp_path, dtype="float32") as llm:
        assert largest_error(run_scored(llm, random_prompts([20])), oracle) < 2e-3


def test_gpt2_in_bfloat16_and_int8(tmp_path, backend):
    """Its checkpoints hold the weights transposed, and some of them are square."""
    oracle = save_tiny(tmp_path, "gpt2", **NO_GROUPS)
    with engine(quantize(tmp_path, tmp_path / "int8")) as llm, counted_ops(backend) as counts:
        assert_no_worse_than_plain_int8(run_scored(llm, random_prompts()), oracle)
    assert "int8_linear" in counts
    assert "linear" not in counts


def test_experts_that_no_family_describes_in_int8(tmp_path, backend):
    oracle = with_outliers(of_transformers("olmoe", **OLMOE)).save(tmp_path)
    with engine(quantize(tmp_path, tmp_path / "int8")) as llm, counted_ops(backend) as counts:
        scored = run_scored(llm, random_prompts([4] * 96))
    assert_no_worse_than_plain_int8(scored, oracle, torch.median)
    assert counts["experts in int8"] == counts["route"] == counts["linear"] > 0


@pytest.mark.parametrize("lost", ["lm_head", "layers.1.mlp.experts.7.down_proj"])
def test_a_float_checkpoint_that_lacks_a_weight(lost, tmp_path):
    save_tiny(tmp_path, "olmoe", **OLMOE)
    tensors = load_file(file := tmp_path / "model.safetensors")
    save_file({name: each for name, each in tensors.items() if lost not in name}, file)
    with pytest.raises(ValueError, match=f"has no tensor for .*{lost}"), engine(tmp_path):
        pass
