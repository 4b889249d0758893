"""Embeddings and reranking, on the published MiniLM models, against transformers."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from support.checkpoints import EMBEDDER, RERANKER
from support.engines import counted_ops, engine, quantize, random_prompts
from support.families import FAMILIES
from support.int8_formats import with_stored_int8
from vllm_backend_plugin import cli
from vllm_backend_plugin.system import own_files
from vllm_backend_plugin.weights import cache

TEXTS = ["Bees dance to show where the flowers are.", "Hi", "The train leaves at nine. " * 20]
W4A8 = "smoothquant_w4a8"
WHOLE_PROMPTS = {"max_num_batched_tokens": 512, "max_logprobs": 20}


@pytest.mark.parametrize(("dtype", "error"), [("float32", 1e-5), ("auto", 2**-10)])
def test_embeddings(dtype, error, backend):
    tokenizer, model = AutoTokenizer.from_pretrained(EMBEDDER), AutoModel.from_pretrained(EMBEDDER)
    states = (model(**tokenizer(text, return_tensors="pt")).last_hidden_state for text in TEXTS)
    expected = functional.normalize(torch.cat([each.mean(dim=1) for each in states]))
    with engine(EMBEDDER, dtype=dtype, **WHOLE_PROMPTS) as llm, counted_ops(backend) as counts:
        actual = torch.tensor([each.outputs.embedding for each in llm.embed(TEXTS, use_tqdm=False)])
    assert (actual - expected).abs().max() < error
    assert counts["paged_attention"] == 6
    assert counts["linear"] >= 24


def test_reranking():
    question, tokenizer = "How do bees talk?", AutoTokenizer.from_pretrained(RERANKER)
    model = AutoModelForSequenceClassification.from_pretrained(RERANKER)
    expected = [model(**tokenizer(question, t, return_tensors="pt")).logits.item() for t in TEXTS]
    with engine(RERANKER, dtype="float32", **WHOLE_PROMPTS) as llm:
        actual = [each.outputs.score for each in llm.score(question, TEXTS, use_tqdm=False)]
    assert actual == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("family", ["Llama", "Qwen3", "OpenELM"])
def test_a_decoder_as_an_embedder(family, tmp_path, plugin_log):
    oracle, prompts, states = FAMILIES[family].save(tmp_path), random_prompts([1, 7, 70]), []
    head = oracle["lm_head"] if family == "OpenELM" else oracle.lm_head
    head.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0].flatten()[-128:]))
    for prompt in prompts:
        oracle(torch.tensor([prompt]), use_cache=False)
    with engine(tmp_path, runner="pooling", dtype="float32") as llm:
        results = llm.embed([{"prompt_token_ids": each} for each in prompts], use_tqdm=False)
    actual = torch.tensor([each.outputs.embedding for each in results])
    assert (actual - functional.normalize(torch.stack(states))).abs().max() < 1e-4
    assert "runs on the fused decoder" in plugin_log.text


def cosines_with_last_states(model, oracle, prompts, **options):
    with engine(model, runner="pooling", quantization="smoothquant", **options) as llm:
        results = llm.embed([{"prompt_token_ids": each} for each in prompts], use_tqdm=False)
    actual = torch.tensor([each.outputs.embedding for each in results])
    states = [oracle.model(torch.tensor([each])).last_hidden_state[0, -1] for each in prompts]
    return functional.cosine_similarity(actual, torch.stack(states).detach())


def test_a_quantized_decoder_as_an_embedder(tmp_path):
    FAMILIES["Qwen3"].save(tmp_path)
    model, prompts = quantize(tmp_path, tmp_path / "int8"), random_prompts([1, 2, 3, 7, 70])
    cosines = cosines_with_last_states(model, with_stored_int8(model), prompts, dtype="float32")
    # They differ only after a value on a half step, which the two round apart.
    assert cosines.median() > 1 - 1e-6
    assert cosines.min() > 0.999


@pytest.mark.slow
def test_a_decoder_is_quantized_as_it_starts_to_embed(tmp_path):
    oracle, prompts = FAMILIES["Qwen3"].save(tmp_path), random_prompts([1, 7, 70])
    assert cosines_with_last_states(tmp_path, oracle, prompts).min() > 0.998


@pytest.mark.parametrize(
    "quantization",
    [None, *(pytest.param(each, marks=pytest.mark.slow) for each in ["smoothquant", W4A8])],
)
def test_a_decoder_as_a_reranker(quantization, tmp_path, plugin_log, monkeypatch):
    """As with Qwen3-Reranker, the score is the chance of one answer token against another."""
    oracle, prompts = FAMILIES["Qwen3"].save(tmp_path), random_prompts([1, 7, 70])
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    answers = AutoTokenizer.from_pretrained(tmp_path).convert_tokens_to_ids(["n", "y"])
    overrides = {
        "architectures": ["Qwen3ForSequenceClassification"],
        "classifier_from_token": ["n", "y"],
        "is_original_qwen3_reranker": True,
    }
    options = {"runner": "pooling", "dtype": "float32", "quantization": quantization}
    with engine(tmp_path, hf_overrides=overrides, **options) as llm:
        results = llm.classify([{"prompt_token_ids": each} for each in prompts], use_tqdm=False)
    actual = torch.tensor([each.outputs.probs[0] for each in results])
    if quantization:
        (entry,) = (each for each in cache.entries() if "-packed-" not in each.name)
        oracle = with_stored_int8(entry, oracle.double())
    logits = torch.stack([oracle(torch.tensor([each])).logits[0, -1, answers] for each in prompts])
    assert (actual - logits.softmax(-1)[:, 1]).abs().max() < 1e-4
    assert "runs on the fused decoder" in plugin_log.text


def test_a_decoders_classifier_stays_in_float(tmp_path):
    config = FAMILIES["Qwen3"].save(tmp_path).config
    config.num_labels = 32
    oracle = AutoModelForSequenceClassification.from_config(config).eval()
    oracle.save_pretrained(tmp_path)
    model = quantize(tmp_path, tmp_path / "int8", calibration_tokens=512)
    stored = {name for file in model.glob("*.safetensors") for name in load_file(file)}
    assert {"score.weight", "model.layers.0.mlp.down_proj.qweight"} <= stored


def test_quantize_keeps_the_pooling_and_eval_reports_the_least_cosine(tmp_path, capsys):
    out, text = str(tmp_path / "int8"), str(Path(__file__).parents[2] / "support/held_out.txt")
    assert cli.run(["quantize", EMBEDDER, out]) == 0
    assert "the least cosine with the float model is 0.99" in capsys.readouterr().out
    assert own_files.users_files(tmp_path / "int8", None) == []
    (tmp_path / "int8/1_Pooling/notes.txt").write_text("mine")
    assert own_files.users_files(tmp_path / "int8", None) == ["1_Pooling"]

    assert cli.run(["eval", out, "--reference", EMBEDDER, "--text", text, "--json"]) == 0
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["least_cosine"] > 0.998
