"""Each family, on a real engine, against its oracle."""

from collections import Counter

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from vllm.engine.arg_utils import EngineArgs

from support.checkpoints import save_tiny
from support.engines import (
    assert_decoding_is_replayed,
    assert_identical,
    assert_no_worse_than_plain_int8,
    engine,
    largest_error,
    one_step,
    quantize,
    random_prompts,
    run_scored,
    scores,
    token_kl,
)
from support.families import FAMILIES
from support.rounding import assert_worst_routed_token_near_plain_int8
from vllm_backend_models.families import FAMILIES as DESCRIBED
from vllm_backend_ops import ops
from vllm_backend_ops.registry import select_backend

shows, slow = pytest.mark.shows, pytest.mark.slow
each_family = pytest.mark.parametrize("family", FAMILIES)


def fused_ops(llm, backend, family):
    functions, counts = one_step(llm, backend)
    assert functions[0] in ("decoder_model_forward_base", "hunyuan_decoder_model_forward_base_pp")
    assert functions.count("decoder_model_forward_base_pp") == 1
    assert functions.count("decoder_layer_forward_base") == FAMILIES[family].layers
    if backend.name == "cpu":
        assert_decoding_is_replayed(llm, backend, lookups=1 + (family == "Gemma4"))
    return counts


def test_every_family_that_takes_any_text_is_here():
    ordinary = {
        family.name
        for family in DESCRIBED
        if not (family.encoders or family.summed_embeddings or family.prompts.whole)
    }
    assert ordinary == {*FAMILIES, "EmbeddingGemma"}  # It has no head, so is among the encoders.


@shows("Float")
@each_family
def test_float32(family, backend, tmp_path):
    oracle = FAMILIES[family].save(tmp_path)
    with engine(tmp_path, dtype="float32") as llm:
        assert largest_error(run_scored(llm, random_prompts()), oracle) < 2e-3
        fused_ops(llm, backend, family)


@pytest.fixture
def float32_products(backend):
    """Turns off the one instruction set that rounds a linear's inputs to bfloat16."""
    with pytest.MonkeyPatch.context() as patch:
        if backend.device.description == "avx512-bf16":
            patch.setenv("VBP_ISA", "avx512-vnni")
        select_backend()
        yield
    select_backend()


@pytest.mark.parametrize("family", ["Llama", "Qwen3", "Gemma3"])
def test_bfloat16_is_closer_to_float32_than_transformers_own(family, tmp_path):
    oracle = FAMILIES[family].save(tmp_path)
    scored = scores(tmp_path, dtype="bfloat16")
    narrow = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    theirs = [
        (
            tokens,
            narrow(torch.tensor([tokens])).logits[0, -len(own) - 1 : -1].float().log_softmax(-1),
        )
        for tokens, own in scored
    ]
    ours, theirs = token_kl(scored, oracle), token_kl(theirs, oracle)
    assert ours.mean() < theirs.mean()
    assert ours.max() < theirs.max()


@shows("Float")
@pytest.mark.usefixtures("float32_products")
@pytest.mark.parametrize(
    "family", [pytest.param(each, marks=() if each == "Llama" else slow) for each in FAMILIES]
)
def test_bfloat16_rounds_only_the_cache(family, tmp_path):
    """The weights are exact in it, and the activations stay in float32."""
    FAMILIES[family].save(tmp_path)
    stored = load_file(file := tmp_path / "model.safetensors")  # Some buffers are not exact yet.
    save_file({name: each.bfloat16().to(each.dtype) for name, each in stored.items()}, file)

    def round_the_cache(query, cache, block_table, query_starts, seq_lens, *_):
        for blocks, length in zip(block_table, seq_lens.tolist(), strict=True):
            used = blocks[: -(-length // cache.shape[2])]
            cache[used] = cache[used].bfloat16().float()

    with (
        engine(tmp_path, dtype="float32", enforce_eager=True) as llm,
        ops.paged_attention.observed(round_the_cache),
        ops.latent_attention.observed(lambda q, cache, _, *rest: round_the_cache(q, cache, *rest)),
    ):
        wide = run_scored(llm, random_prompts())
    assert_identical(scores(tmp_path, dtype="bfloat16"), wide)


@pytest.mark.usefixtures("float32_products")
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("Llama", {}),
        ("Mistral", {}),
        ("Qwen2", {"num_hidden_layers": 3, "layer_types": None, "max_window_layers": 1}),
        ("Qwen3", {}),
    ],
)
def test_a_bfloat16_cache_stays_close(family, options, tmp_path):
    oracle = FAMILIES[family].save(tmp_path, **options)
    # It rounds by up to 2^-8 of each key and value.
    assert token_kl(scores(tmp_path, dtype="bfloat16"), oracle).mean() < (4 * 2**-8) ** 2 / 2


@shows("Int8")
@each_family
def test_int8(family, backend, tmp_path):
    tiny = FAMILIES[family]
    oracle = tiny.save(tmp_path)
    with engine(quantize(tmp_path, tmp_path / "int8", calibration_tokens=2048)) as llm:
        counts = fused_ops(llm, backend, family)
        counts["route"] += counts["grouped_route"]
        # Any rounding sends a few tokens to another expert, which spoils the rest of their prompts.
        lengths = [4] * 96 if counts["route"] else [1, 7, 70, 150]
        scored = run_scored(llm, random_prompts(lengths))
        if counts["route"]:
            assert_worst_routed_token_near_plain_int8(llm, oracle, random_prompts([16] * 3))
    # A delta net norms a head that is all but zero, whose sign any rounding may then turn.
    jumps = counts["route"] or counts["gated_delta_rule"]
    assert_no_worse_than_plain_int8(scored, oracle, torch.median if jumps else torch.mean)

    unfused = "rms_norm", "layer_norm", "linear", "activation", "gated_activation"
    last_norm = "layer_norm" if counts["layer_norm_quant"] else "rms_norm"
    floats = Counter({name: counts[name] for name in unfused})
    assert floats == Counter(tiny.unfused) + Counter([last_norm])
    assert counts["experts in int8"] == counts["route"]
    assert not counts["experts in float"]


@slow
@shows("PP")
@each_family
def test_two_stages(family, tmp_path):
    FAMILIES[family].save(tmp_path)
    if family == "Gemma4":  # Only its larger models, which lack these two, can be cut.
        with pytest.raises(ValueError, match="pipeline stages for a model with hidden_size_per"):
            EngineArgs(str(tmp_path), pipeline_parallel_size=2).create_engine_config()
        FAMILIES[family].save(tmp_path, num_kv_shared_layers=0, hidden_size_per_layer_input=0)
    model = quantize(tmp_path, tmp_path / "int8", calibration_tokens=512)
    with engine(model, pipeline_parallel_size=2) as llm:
        assert all(llm.collective_rpc(lambda worker: bool(worker.model_runner._patches)))
        split = run_scored(llm, random_prompts())
    assert_identical(split, scores(model))


@slow
@shows("TP")
@each_family
def test_two_ranks(family, tmp_path):
    oracle = FAMILIES[family].save(tmp_path)
    with engine(tmp_path, dtype="float32", tensor_parallel_size=2) as llm:
        assert all(llm.collective_rpc(lambda worker: bool(worker.model_runner._patches)))
        assert largest_error(run_scored(llm, random_prompts()), oracle) < 2e-3


def test_the_mlp_runs_in_chunks_and_on_transformers_modules_too(tmp_path, backend):
    """Qwen3 is one of vLLM's own classes unless it is asked to use the Transformers backend."""
    oracle = save_tiny(tmp_path, "qwen3")
    options = {"model_impl": "transformers", "additional_config": {"mlp_chunk_tokens": 5}}
    rows = []
    with engine(tmp_path, dtype=torch.float32, **options) as llm:
        assert fused_ops(llm, backend, "Qwen3") == {
            "embedding": 1,
            "rms_norm": 7,
            "linear": 13,
            "rotary_cache_write": 3,
            "paged_attention": 3,
            "gated_activation": 3,
            "sample": 1,
        }
        with ops.gated_activation.observed(lambda x, _: rows.append(len(x))):
            assert largest_error(run_scored(llm, random_prompts()), oracle) < 2e-3
    assert max(rows) == 5
