"""Each family, on a real engine, against transformers."""

import pytest
import torch

from support.checkpoints import FAMILIES, TINY, save_tiny
from support.engines import (
    assert_no_worse_than_plain_int8,
    engine,
    largest_error,
    mean_kl,
    one_step,
    quantize,
    random_prompts,
    run_scored,
)
from vllm_backend_ops import ops

LAYERS = TINY["num_hidden_layers"]


@pytest.fixture(scope="module", params=FAMILIES)
def tiny(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return folder, save_tiny(folder, request.param, **FAMILIES[request.param])


def fused_ops(llm, backend):
    functions, counts = one_step(llm, backend)
    assert functions == ["decoder_model_forward_base_pp"] + ["decoder_layer_forward_base"] * LAYERS
    return counts


ATTENTION_AND_SAMPLING = {
    "embedding": 1,
    "rotary_cache_write": LAYERS,
    "paged_attention": LAYERS,
    "sample": 1,
}
FLOAT_STEP = ATTENTION_AND_SAMPLING | {
    "rms_norm": 2 * LAYERS + 1,
    "linear": 4 * LAYERS + 1,
    "gated_activation": LAYERS,
}
INT8_STEP = ATTENTION_AND_SAMPLING | {
    "rms_norm_quant": 2 * LAYERS,
    "rms_norm": 1,
    "quantize": LAYERS + 1,
    "int8_linear": 4 * LAYERS + 1,
    "gated_activation_quant": LAYERS,
}


def test_float32(tiny, backend):
    folder, oracle = tiny
    with engine(folder, dtype="float32") as llm:
        assert largest_error(run_scored(llm, random_prompts()), oracle) < 2e-3
        assert fused_ops(llm, backend) == FLOAT_STEP


def test_bfloat16(tiny, backend):
    folder, oracle = tiny
    with engine(folder, dtype="bfloat16") as llm:
        # The weights are exact, so only the cache rounds: by up to 2^-8 of each key and value.
        assert mean_kl(run_scored(llm, random_prompts()), oracle) < (4 * 2**-8) ** 2 / 2
        assert fused_ops(llm, backend) == FLOAT_STEP


def test_int8(tiny, backend, tmp_path):
    folder, oracle = tiny
    with engine(quantize(folder, tmp_path / "int8")) as llm:
        assert_no_worse_than_plain_int8(run_scored(llm, random_prompts()), oracle)
        assert fused_ops(llm, backend) == INT8_STEP

        (parameters,) = llm.apply_model(lambda model: dict(model.named_parameters()))
        float_matrices = [n for n, p in parameters.items() if p.ndim > 1 and p.is_floating_point()]
        assert float_matrices == ["model.embed_tokens.weight"]


def test_the_mlp_runs_in_chunks_and_on_transformers_modules_too(tmp_path, backend):
    """Qwen3 is one of vLLM's own classes unless it is asked to use the Transformers backend."""
    oracle = save_tiny(tmp_path, "qwen3")
    options = {"model_impl": "transformers", "additional_config": {"mlp_chunk_tokens": 5}}
    rows = []
    with engine(tmp_path, dtype=torch.float32, **options) as llm:
        assert fused_ops(llm, backend) == FLOAT_STEP
        with ops.gated_activation.observed(lambda x, _: rows.append(len(x))):
            assert largest_error(run_scored(llm, random_prompts()), oracle) < 2e-3
    assert max(rows) == 5
