"""Conversions of models that ask something unusual of the conversion's engines."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from support.checkpoints import oracle_logprobs, save_tiny
from support.engines import largest_error, quantize, scores
from vllm_backend_plugin.conversion.convert import convert
from vllm_backend_plugin.conversion.evaluation.scoring import local_engine, logits_of
from vllm_backend_plugin.conversion.recipe import Recipe
from vllm_backend_plugin.conversion.source import Source

LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 10_000.0,
    "original_max_position_embeddings": 4096,
    "short_factor": [1.0] * 16,
    "long_factor": [1.0 + i for i in range(16)],
}
GEMMA3N = {
    "num_hidden_layers": 4,
    "head_dim": 32,
    "vocab_size_per_layer_input": 259,
    "hidden_size_per_layer_input": 16,
    "laurel_rank": 16,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "activation_sparsity_pattern": [0.95, 0.95, 0.0, 0.0],
    "sliding_window": 20,
}


def save_phi(folder, long_factor=LONG_ROPE["long_factor"], **factors):
    rope = LONG_ROPE | {"long_factor": long_factor, **factors}
    lengths = {"max_position_embeddings": 131_072, "original_max_position_embeddings": 4096}
    return save_tiny(folder, "phi3", rope_parameters=rope, **lengths)


def test_a_long_context_needs_one_windows_cache_and_keeps_its_rotary_factors(tmp_path):
    save_phi(tmp_path / "model")
    # Transformers takes the short factors for a short prompt, so its short ones are the long.
    oracle = save_phi(tmp_path / "oracle", short_factor=LONG_ROPE["long_factor"])
    tokens = torch.randint(3, 259, [512]).tolist()
    room_for_600_tokens = 600 * 3 * 2 * 2 * 32 * 4
    options = {"model": str(tmp_path / "model"), "dtype": "float32", "max_model_len": 16_384}
    with local_engine(512, kv_cache_memory_bytes=room_for_600_tokens, **options) as llm:
        (logits,) = logits_of(llm, [tokens], "")
    assert (logits.log_softmax(-1) - oracle_logprobs(oracle, [*tokens, 0])).abs().max() < 2e-3


def test_gemma3n_is_as_in_transformers(tmp_path):
    oracle = save_tiny(tmp_path, "gemma3n_text", **GEMMA3N)
    assert largest_error(scores(tmp_path, dtype="float32"), oracle) < 2e-3


def test_gemma3n_converts(tmp_path):
    save_tiny(tmp_path, "gemma3n_text", **GEMMA3N)
    (out := tmp_path / "int8").mkdir()
    assert convert(Source(str(tmp_path)), out, Recipe(calibration_tokens=256)).mean_kl < 0.05
    stored = load_file(out / "model-00001.safetensors")
    assert "model.layers.0.altup.modality_router.weight" in stored
    assert "model.layers.0.mlp.down_proj.qweight" in stored


def test_a_float_weight_that_vllm_reads_is_named(tmp_path):
    save_tiny(tmp_path, "gemma3n_text", **GEMMA3N)
    (out := tmp_path / "int8").mkdir()
    no_float_layers = Recipe(calibration_tokens=32, mlu_layout=True, largest_rotation=1)
    with pytest.raises(ValueError, match=r"float weight of model\.layers\.0\.altup\.modality_"):
        convert(Source(str(tmp_path)), out, no_float_layers)


def test_a_token_that_the_float_model_cannot_take_is_named(tmp_path):
    """vLLM's Gemma3n divides by an embedding's size, and transformers zeroes that of padding."""
    model = save_tiny(tmp_path, "gemma3n_text", **GEMMA3N)
    (space,) = AutoTokenizer.from_pretrained(tmp_path).encode(" ")
    model.get_input_embeddings().weight.data[space] = 0
    model.save_pretrained(tmp_path)
    with pytest.raises(
        ValueError, match=f"calibration, .* token {space} .* embedding is all zeros"
    ):
        quantize(tmp_path, tmp_path / "int8")
