"""Embeddings and reranking, on the published MiniLM models, against transformers."""

import pytest
import torch
from torch.nn import functional
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from support.checkpoints import EMBEDDER, RERANKER
from support.engines import counted_ops, engine, random_prompts
from support.families import FAMILIES

TEXTS = ["Bees dance to show where the flowers are.", "Hi", "The train leaves at nine. " * 20]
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
