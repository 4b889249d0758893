"""Blobs that Ollama's converter wrote, against the models that they were made from."""

import json
from urllib.error import HTTPError

import gguf
import numpy as np
import pytest
import torch
from jinja2 import TemplateError
from torch.nn import functional
from transformers import AutoTokenizer

from server import serve
from support.checkpoints import oracle_logprobs
from support.engines import engine, largest_error, random_prompts, scores, token_kl
from support.gguf_encoders import ENCODERS
from support.gguf_encoders import fixture as encoder_fixture
from support.gguf_models import (
    CHAT,
    TEXTS,
    options_and_oracle,
    rebuilt_from_config,
    rewritten,
    stored_weights,
    weights_of,
)
from support.ollama_models import BLOBS, IMPORTED, IN_FLOATS, blob
from support.sentence_models import difference, embed
from vllm_backend_models.gguf.header import read_header
from vllm_backend_models.gguf.model import open_model
from vllm_backend_models.gguf.ollama import in_usual_dialect
from vllm_backend_plugin.weights.gguf_folders import tokenizer_folder
from vllm_backend_plugin.weights.sources.gguf.architectures import ARCHITECTURES
from vllm_backend_plugin.weights.sources.gguf.config import generation_config, own_config

IDS = json.loads((BLOBS / "token_ids.json").read_text())
PROMPTS = random_prompts((40, 70))


def tokenizer_of(path):
    return AutoTokenizer.from_pretrained(tokenizer_folder(open_model(path)))


@pytest.mark.parametrize("name", IMPORTED)
def test_the_weights_and_the_config_are_the_originals(name):
    original, stored = IMPORTED[name].original.model(), dict(stored_weights(blob(name)))
    expected = weights_of(original)
    assert stored.keys() == expected.keys()
    for key, values in expected.items():  # Of its types, only Q8_0 rounds them, by half a step.
        assert (stored[key].float() - values).abs().max() <= values.abs().max() / 230, key
    rebuilt = rebuilt_from_config(blob(name), original)
    error = oracle_logprobs(rebuilt, PROMPTS[1]) - oracle_logprobs(original, PROMPTS[1])
    assert error.abs().max() < 1e-4


@pytest.mark.parametrize("name", IDS)
def test_the_token_ids_are_the_originals(name):
    # From a SentencePiece model, Ollama does not keep which tokens were added, as `<think>` was.
    count = 4 if open_model(blob(name)).metadata["tokenizer.ggml.model"] == "llama" else 5
    assert tokenizer_of(blob(name))(TEXTS[:count]).input_ids == IDS[name][:count]


@pytest.mark.parametrize("name", IN_FLOATS)
def test_a_float_blob_is_served(name):
    scored = scores(blob(name), PROMPTS, dtype="float32")
    assert largest_error(scored, IMPORTED[name].original.model()) < 2e-3


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in IMPORTED if name not in IN_FLOATS])
def test_a_quantized_blob_is_served(name):
    options, oracle = options_and_oracle(IMPORTED[name].original)
    weights = weights_of(oracle)
    for key, values in stored_weights(blob(name)):  # It takes the roundings of Q8_0.
        weights[key].copy_(values)
    assert token_kl(scores(blob(name), PROMPTS, **options), oracle).max() < 0.004


@pytest.mark.slow
def test_an_embedder_is_served():
    model, prompts = ENCODERS["bert"].model(), [{"prompt_token_ids": each} for each in PROMPTS]
    means = [model(torch.tensor([each])).last_hidden_state[0].mean(0) for each in PROMPTS]
    with engine(blob("bert"), max_num_batched_tokens=2048, dtype="float32") as llm:
        assert difference(embed(llm, prompts), functional.normalize(torch.stack(means))) < 1e-4


def test_a_chat_is_told_where_the_template_is():
    with pytest.raises(TemplateError, match=r"Ollama keeps .* Serve it with --chat-template"):
        tokenizer_of(blob("llama")).apply_chat_template(CHAT)


@pytest.mark.slow
def test_a_server_without_a_template_starts_quietly_and_completes(tmp_path):
    with serve([str(blob("llama")), "--kv-cache-memory-bytes", "16M"], tmp_path / "log") as server:
        assert server.complete(prompt="a", max_tokens=1)["usage"]["completion_tokens"] == 1
        assert "Traceback" not in server.log.read_text()
        with pytest.raises(HTTPError, match="400"):
            server.post("/v1/chat/completions", messages=CHAT)


def test_each_end_token_ends_a_reply_and_padding_is_no_token(tmp_path):
    path = rewritten(blob("llama"), tmp_path / "a", {"tokenizer.ggml.eos_token_ids": [2, 30, 31]})
    assert generation_config(open_model(path))["eos_token_id"][:3] == [2, 30, 31]
    assert "[PAD0]" not in tokenizer_of(path).get_vocab()


def deepened_gemma3(out, layers, settings):
    first = [each for each in gguf.GGUFReader(blob("gemma3-images")).tensors if ".0." in each.name]
    tensors = {
        each.name.replace(".0.", f".{index}."): (each.data, each.tensor_type)
        for index in range(6, layers)
        for each in first
    }
    settings = {"gemma3.block_count": layers, **settings}
    return own_config(open_model(rewritten(blob("gemma3-images"), out, settings, tensors)))


def test_the_published_gemma3s_are_corrected_as_ollama_corrects_them(tmp_path):
    small = deepened_gemma3(tmp_path / "1b", 26, {"gemma3.final_logit_softcapping": 30.0})
    assert small["final_logit_softcapping"] is None
    rotary = deepened_gemma3(tmp_path / "4b", 34, {})["rope_parameters"]["full_attention"]
    assert rotary == {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0}


def test_gemma3s_token_without_a_row_is_left_out(tmp_path):
    table = next(x for x in gguf.GGUFReader(blob("gemma3")).tensors if "token_embd" in x.name)
    shorter = {table.name: (table.data[:390], table.tensor_type)}
    assert len(tokenizer_of(rewritten(blob("gemma3"), tmp_path / "a", tensors=shorter))) == 390


def test_the_published_embedding_gemma_is_called_a_gemma3(tmp_path):
    """Ollama 0.24 cannot convert one, so llama.cpp's file gets the names that Ollama reads."""
    source = encoder_fixture("embedding-gemma")
    usual, settings = open_model(source), {"general.architecture": "gemma3"}
    for key, value in usual.metadata.items():
        if key.startswith("gemma-embedding.") and not isinstance(value, np.ndarray):
            settings |= {key: None, key.replace("gemma-embedding", "gemma3"): value}
    names = {"dense_2": "dense.0", "dense_3": "dense.1", "output_norm": "norm"}
    tensors = {}
    for each in gguf.GGUFReader(source).tensors:
        if name := names.get(each.name.removesuffix(".weight")):
            tensors |= {each.name: None, f"{name}.weight": (each.data, each.tensor_type)}
    translated = open_model(rewritten(source, tmp_path / "a", settings, tensors))
    assert translated.tensors.keys() == usual.tensors.keys()
    assert own_config(translated) == own_config(usual)


@pytest.mark.parametrize("name", IDS)
def test_no_value_of_any_setting_breaks_the_translation(name):
    """What is wrong with such a value is said later, as for any other file."""
    header = read_header(blob(name))
    tensors = {each.name: each for each in header.tensors}
    for key in header.metadata.keys() - {"general.architecture"}:
        for value in 0, -1.5, "x", True, np.zeros(0), np.arange(3), np.full(2, np.nan):
            metadata, _ = in_usual_dialect(header.metadata | {key: value}, tensors)
            assert metadata["general.architecture"] in ARCHITECTURES
