"""Embedders, rerankers and classifiers from GGUF, against transformers on their originals."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from torch import nn
from torch.nn import functional
from transformers import AutoTokenizer
from vllm.engine.arg_utils import EngineArgs

from support.engines import engine, random_prompts
from support.gguf_encoders import DENSE, ENCODERS, FIXTURES, PAIR, fixture, on_grid
from support.gguf_models import TEXTS, rewritten, with_rounded_inputs
from support.sentence_models import difference, embed, score
from vllm_backend_errors import RefusalError
from vllm_backend_models.gguf.model import open_model
from vllm_backend_plugin.startup.arguments import checked_config
from vllm_backend_plugin.weights.gguf_folders import tokenizer_folder

IDS = json.loads((FIXTURES / "token_ids.json").read_text())
PASSAGES = random_prompts((1, 9, 70))
PROMPTS = [{"prompt_token_ids": each} for each in PASSAGES]
OPTIONS = {"max_num_batched_tokens": 2048, "max_logprobs": 20, "dtype": "float32"}
HEADS = "classifier", "pre_classifier", "head", "lm_head", "bert.pooler"


def oracle(name):
    """The linears of a head stay in floats, so their inputs are not rounded."""
    model = ENCODERS[name].model()
    body = (x for path, x in model.named_modules() if not path.startswith(HEADS))
    with_rounded_inputs(nn.ModuleList(x for x in body if isinstance(x, nn.Linear)))
    return model


def config_of(path, **options):
    return checked_config(EngineArgs(str(path), **options)).model_config


@pytest.mark.parametrize("name", ENCODERS)
def test_the_tokenizer_gives_the_originals_ids(name):
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder(open_model(fixture(name))))
    assert tokenizer(TEXTS).input_ids == IDS[name]["texts"]
    assert dict(tokenizer(*PAIR, return_attention_mask=False)) == IDS[name]["pair"]


@pytest.mark.parametrize("name", [name for name, each in ENCODERS.items() if each.pooling])
def test_embeddings(name, plugin_log):
    model = oracle(name)
    states = [model(torch.tensor([each])).last_hidden_state[0] for each in PASSAGES]
    pooled = torch.stack([x[0] if ENCODERS[name].pooling == "cls" else x.mean(0) for x in states])
    for path, shape in DENSE.items() if name == "embedding-gemma" else ():
        pooled = pooled @ on_grid(path, torch.Size(shape)).T
    with engine(fixture(name), **OPTIONS) as llm:
        together, alone = embed(llm, PROMPTS), embed(llm, PROMPTS[1:2])
    assert difference(together, functional.normalize(pooled)) < 5e-3
    assert torch.equal(together[1:2], alone)
    assert "runs on the fused decoder" in plugin_log.text


@pytest.mark.parametrize("name", ["bert-reranker", "xlm-roberta-reranker", "modern-bert-reranker"])
def test_reranking(name, plugin_log):
    model = oracle(name)
    if lacks_pooler := name == "bert-reranker":
        model.bert.pooler.dense = model.bert.pooler.activation = nn.Identity()
    inputs = {key: torch.tensor([ids]) for key, ids in IDS[name]["pair"].items()}
    with engine(fixture(name), **OPTIONS) as llm:
        assert difference(score(llm, *PAIR), model(**inputs).logits[0].sigmoid()) < 5e-3
    assert ("lacks BERT's pooler" in plugin_log.text) == lacks_pooler


def test_qwen3s_reranker_weighs_yes_against_no_after_the_files_template():
    path = fixture("qwen3-reranker")
    template = open_model(path).metadata["tokenizer.chat_template.rerank"]
    with engine(path, max_model_len=256, **OPTIONS) as llm:
        [result] = llm.score("Who?", "A {query}", use_tqdm=False)
        prompt = llm.get_tokenizer().encode(template.format(query="Who?", document="A {query}"))
        answers = llm.get_tokenizer().convert_tokens_to_ids(["yes", "no"])
    assert result.prompt_token_ids == prompt
    yes, _ = oracle("qwen3-reranker")(torch.tensor([prompt])).logits[0, -1, answers].softmax(0)
    assert difference(result.outputs.score, yes) < 5e-3


def test_classifying():
    model = oracle(name := "distilbert-classifier")
    expected = torch.cat([model(torch.tensor([each])).logits for each in PASSAGES]).softmax(1)
    with engine(fixture(name), **OPTIONS) as llm:
        actual = [each.outputs.probs for each in llm.classify(PROMPTS, use_tqdm=False)]
    assert difference(actual, expected) < 5e-3


def test_dense_layers_that_differ_under_one_header_get_folders_of_their_own(tmp_path):
    def dense_file(value):
        tensors = {"dense_2.weight": (np.full(DENSE["2_Dense"], value, np.float32), Type.F32)}
        path = rewritten(fixture("embedding-gemma"), tmp_path / "model.gguf", tensors=tensors)
        return Path(config_of(path).model, "2_Dense", "model.safetensors").read_bytes()

    assert dense_file(1) != dense_file(2)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("bert", {"bert.pooling_type": 4}, "a reranker's, but it has no classifier"),
        ("bert", {"bert.attention.causal": True}, "attention.causal to True"),
        ("embedding-gemma", {"gemma-embedding.pooling_type": None}, "but no pooling_type"),
        ("modern-bert-reranker", {"modern-bert.classifier.activation": "silu"}, "to silu"),
        ("xlm-roberta", {"tokenizer.ggml.precompiled_charsmap": b"ab"}, "cannot be read"),
    ],
)
def test_refusals(tmp_path, name, settings, message):
    with pytest.raises(RefusalError, match=message):
        config_of(rewritten(fixture(name), tmp_path / "model.gguf", settings))


def test_an_encoder_that_does_not_say_how_it_pools_gets_a_warning(tmp_path, plugin_log):
    config_of(fixture("bert"))
    assert "no pooling_type" not in plugin_log.text
    config_of(rewritten(fixture("bert"), tmp_path / "model.gguf", {"bert.pooling_type": None}))
    assert "has no pooling_type" in plugin_log.text


@pytest.mark.parametrize("name", ["xlm-roberta-reranker", "qwen3-reranker"])
def test_the_originals_config_may_be_named(name, tmp_path):
    ENCODERS[name].model().config.save_pretrained(tmp_path)
    own, adopted = (config_of(fixture(name), hf_config_path=x) for x in (None, str(tmp_path)))
    assert adopted.architectures == own.architectures
    assert (adopted.max_model_len, adopted.hf_config.num_labels) == (own.max_model_len, 1)


def test_a_named_config_need_not_have_nomics_published_keys(tmp_path):
    ENCODERS["nomic-bert"].model().config.save_pretrained(tmp_path)
    with engine(fixture("nomic-bert"), **OPTIONS) as llm:
        expected = embed(llm, PROMPTS)
    with engine(fixture("nomic-bert"), hf_config_path=str(tmp_path), **OPTIONS) as llm:
        assert torch.equal(embed(llm, PROMPTS), expected)


def test_a_named_config_that_is_no_json_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert",}')
    with pytest.raises(RefusalError, match=r"config\.json of .* is no JSON"):
        config_of(fixture("bert"), hf_config_path=str(tmp_path))


def ids_with(name, settings, tmp_path, texts=TEXTS):
    settings = {f"tokenizer.ggml.{key}": value for key, value in settings.items()}
    model = open_model(rewritten(fixture(name), tmp_path / "model.gguf", settings))
    return AutoTokenizer.from_pretrained(tokenizer_folder(model))(texts).input_ids


@pytest.mark.parametrize("bos", [None, 0])
def test_an_early_bert_begins_with_cls_whatever_its_bos(bos, tmp_path):
    """Those converters copied BOS from config.json, where some BERTs have the id of [PAD]."""
    early = {"bos_token_id": bos, "add_bos_token": None, "add_eos_token": None}
    assert ids_with("bert", early, tmp_path) == IDS["bert"]["texts"]


def test_an_early_bert_keeps_the_case_if_its_vocabulary_has_capitals(tmp_path):
    tokens = open_model(fixture("bert")).metadata["tokenizer.ggml.tokens"].read()
    small, capital = tokens.index("\u2581a"), tokens.index("\u2581b")
    early = {"normalizer.lowercase": None}
    assert ids_with("bert", early, tmp_path, "A")[1:-1] == [small]
    tokens[capital] = "\u2581A"
    assert ids_with("bert", early | {"tokens": tokens}, tmp_path, "A")[1:-1] == [capital]


@pytest.mark.parametrize("merges_spaces", [False, True])
def test_unigram_without_a_space_prefix_keeps_the_spaces_between_words(merges_spaces, tmp_path):
    """As in llama.cpp, the first word too gets a space if runs of them are merged."""
    settings = {"add_space_prefix": False, "remove_extra_whitespaces": merges_spaces}
    tokens = open_model(fixture("xlm-roberta")).metadata["tokenizer.ggml.tokens"].read()
    ids = ids_with("xlm-roberta", settings, tmp_path, "the other one")
    expected = "\u2581" * merges_spaces + "the\u2581other\u2581one"
    assert "".join(tokens[each] for each in ids[1:-1]) == expected
