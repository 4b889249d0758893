"""Models that no family describes keep vLLM's forward, and still run on our ops."""

import pytest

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

NO_GROUPS = {"num_key_value_heads": 4}


@pytest.mark.parametrize(
    ("model_type", "options", "cause", "own_ops"),
    [
        ("gpt2", NO_GROUPS, "no family describes it", {"layer_norm"}),
        ("bloom", NO_GROUPS, "no family describes it", set()),  # ALiBi
        (
            "gemma3_text",
            {"head_dim": 32},
            "no family describes it",
            {"rms_norm", "gated_activation"},
        ),
        ("phi", {"qk_layernorm": True}, "its family has no role for layers.0.self_attn.q_", set()),
        ("llama", {"hidden_act": "relu"}, "there is no fused op for the activation", {"rms_norm"}),
    ],
    ids=["gpt2", "bloom", "gemma3", "phi with normed queries", "llama with relu"],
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


def test_gpt2_in_bfloat16_and_int8(tmp_path, backend):
    """Its checkpoints hold the weights transposed, and some of them are square."""
    oracle = save_tiny(tmp_path, "gpt2", **NO_GROUPS)
    with engine(quantize(tmp_path, tmp_path / "int8")) as llm, counted_ops(backend) as counts:
        assert_no_worse_than_plain_int8(run_scored(llm, random_prompts()), oracle)
    assert "int8_linear" in counts
    assert "linear" not in counts
