"""Published checkpoints, against transformers in float32 or against one worker."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from support.checkpoints import SMOLLM, oracle_logprobs
from support.engines import (
    assert_identical,
    engine,
    largest_error,
    mean_kl,
    quantize,
    run_scored,
    scores,
)

shows = pytest.mark.shows
pytestmark = pytest.mark.slow
LARGER = {
    "GraniteMoE": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "OLMo 2": "allenai/OLMo-2-0425-1B-Instruct",
    "Phi": "microsoft/phi-1_5",
}
MODELS = {"Llama": SMOLLM, "GPT-NeoX": "EleutherAI/pythia-160m", **LARGER}
LARGEST = {"SmolLM3": "HuggingFaceTB/SmolLM3-3B"}
"""Converting it takes minutes, so its int8 is left to benchmarks/accuracy.py."""
TEXT = (
    "A lock keeper opens the lower gates only when the water on both sides stands level. Until "
    "then the weight of the river holds them shut, and no number of people could push them apart."
)
PROSE_AND_CODE = (
    "The tide tables were printed a year ahead, and the harbour master trusted them less than his "
    "knee. On the night of the storm both agreed, so he rang the bell, woke the crews, and had "
    "every boat hauled above the wall before the water came.\n\ndef depth(hour):\n    return 4 + "
    "3 * cos(2 * pi * hour / 12.42)"
)


def published(family):
    """The oracle is loaded on demand, so that it and an engine need not fit in memory together."""
    name = (MODELS | LARGEST)[family]
    tokens = AutoTokenizer.from_pretrained(name).encode(TEXT)
    oracle = partial(AutoModelForCausalLM.from_pretrained, name, dtype=torch.float32)
    return name, [tokens, tokens[20:25]], oracle


# This needs the most memory, so it comes before the conversions, which leave the process larger.
@shows("Float", real=True)
@pytest.mark.parametrize("family", LARGER | LARGEST)
def test_float32(family, monkeypatch):
    name, prompts, oracle = published(family)
    # In a process of its own, the engine gives all its memory back.
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")
    scored = scores(name, prompts, dtype="float32", max_model_len=128)
    assert largest_error(scored, oracle()) < 2e-3


@shows("Int8", real=True)
@pytest.mark.parametrize("family", MODELS)
def test_int8_needs_no_warning(family, tmp_path):
    name, prompts, oracle = published(family)
    assert (
        mean_kl(scores(quantize(name, tmp_path / "int8"), prompts, max_model_len=128), oracle())
        < 0.01
    )


@shows("Float", family="GPT-NeoX", real=True)
@shows("TP", family="GPT-NeoX", real=True)
@shows("PP", family="GPT-NeoX", real=True)
def test_pythia_in_float32():
    name, prompts, load_oracle = published("GPT-NeoX")
    oracle = load_oracle()
    whole = scores(name, prompts, dtype="float32")
    ranks = scores(name, prompts, dtype="float32", tensor_parallel_size=2)
    # Its logits are in the thousands, so float32 itself is the limit: transformers' too.
    own = [(tokens, oracle_logprobs(oracle, tokens)) for tokens, _ in whole]
    limit = 2 * largest_error(own, oracle.double())
    assert largest_error(whole, oracle) < limit
    assert largest_error(ranks, oracle) < limit
    assert_identical(scores(name, prompts, dtype="float32", pipeline_parallel_size=2), whole)


def mixed_prompts(model):
    tokens = AutoTokenizer.from_pretrained(model).encode(PROSE_AND_CODE)
    return [tokens, tokens[40:45]]


@pytest.mark.parametrize("quantization", [None, "smoothquant"])
@shows("PP", family="Llama", real=True)
def test_llama_in_stages(quantization):
    prompts = mixed_prompts(SMOLLM)
    whole = scores(SMOLLM, prompts, quantization=quantization)
    for stages in (2, 3):
        split = scores(SMOLLM, prompts, quantization=quantization, pipeline_parallel_size=stages)
        assert_identical(split, whole)


@shows("TP", family="Llama", real=True)
def test_llama_on_two_ranks(tmp_path, monkeypatch):
    files = ["*.json", "*.safetensors", "*.txt"]
    model = Path(snapshot_download("HuggingFaceTB/SmolLM2-1.7B-Instruct", allow_patterns=files))
    int8, prompts = quantize(model, tmp_path / "int8"), mixed_prompts(model)
    # An engine in this process would keep the memory that the ranks need.
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")

    def prompt_scores(model, **options):
        with engine(model, max_model_len=128, **options) as llm:
            return torch.cat([logprobs for _, logprobs in run_scored(llm, prompts, new_tokens=1)])

    exact = prompt_scores(model, dtype="float32")
    error = (prompt_scores(model, dtype="float32", tensor_parallel_size=2) - exact).abs().max()
    one, two = (
        (exact.exp() * (exact - prompt_scores(int8, tensor_parallel_size=ranks))).sum(dim=-1).mean()
        for ranks in (1, 2)
    )
    print(json.dumps({"float32 error": error.item(), "KL": [one.item(), two.item()]}))
    assert error < 2e-3
    assert two <= 1.5 * one
