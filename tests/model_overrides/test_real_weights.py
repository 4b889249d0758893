"""Published checkpoints, against transformers in float32."""

from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from support.checkpoints import SMOLLM, oracle_logprobs
from support.engines import assert_identical, largest_error, mean_kl, quantize, scores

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


def published(family):
    """The oracle is loaded on demand, so that it and an engine need not fit in memory together."""
    name = (MODELS | LARGEST)[family]
    tokens = AutoTokenizer.from_pretrained(name).encode(TEXT)
    oracle = partial(AutoModelForCausalLM.from_pretrained, name, dtype=torch.float32)
    return name, [tokens, tokens[20:25]], oracle


@shows("Int8", real=True)
@pytest.mark.parametrize("family", MODELS)
def test_int8_needs_no_warning(family, tmp_path):
    name, prompts, oracle = published(family)
    assert (
        mean_kl(scores(quantize(name, tmp_path / "int8"), prompts, max_model_len=128), oracle())
        < 0.01
    )


@shows("Float", real=True)
@pytest.mark.parametrize("family", LARGER | LARGEST)
def test_float32(family, monkeypatch):
    name, prompts, oracle = published(family)
    # In a process of its own, the engine gives all its memory back.
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")
    scored = scores(name, prompts, dtype="float32", max_model_len=128)
    assert largest_error(scored, oracle()) < 2e-3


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
