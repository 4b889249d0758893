"""Text encoders, packed without padding, against transformers on one passage at a time."""

import json
from pathlib import Path

import pytest
import torch
from torch.nn import functional
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, AutoTokenizer
from transformers import AutoModelForTokenClassification as AutoTokenClassifier
from vllm.config import ModelConfig, PoolerConfig
from vllm.engine.arg_utils import EngineArgs

from support.checkpoints import (
    EMBEDDER,
    VOCABULARY,
    random_values,
    save_tokenizer,
    update_config,
    with_plain_int8,
)
from support.engines import counted_ops, engine, quantize, random_prompts
from support.int4 import with_even_levels
from vllm_backend_errors import RefusalError
from vllm_backend_plugin.conversion.recipe import WIDE_ROTATION
from vllm_backend_plugin.startup.splits import recommended_split
from vllm_backend_plugin.system import host

shows, slow = pytest.mark.shows, pytest.mark.slow
SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4}
SIZES |= {"num_hidden_layers": 3, "vocab_size": VOCABULARY, "max_position_embeddings": 256}
SIZES |= {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
# The published config has these, and transformers' lacks them.
NOMIC = {"activation_function": "swiglu", "layer_norm_epsilon": 1e-12, "n_inner": 192}
NOMIC |= {"n_embd": 128, "n_layer": 3, "rotary_emb_scale_base": None}
NOMIC |= dict.fromkeys(["mlp_fc1_bias", "mlp_fc2_bias", "qkv_proj_bias"], False)
ENCODERS = {
    "BERT": {"model_type": "bert"},
    "RoBERTa": {
        "model_type": "xlm-roberta",
        "type_vocab_size": 1,
        "position_embedding_type": "absolute",
    },
    "NomicBERT": {"model_type": "nomic_bert", "rotary_emb_interleaved": False} | NOMIC,
    "ModernBERT": {"model_type": "modernbert", "local_attention": 16}
    | {"cls_token_id": 0, "sep_token_id": 2, "classifier_pooling": "mean"},
    "DistilBERT": {"model_type": "distilbert", "hidden_dim": 192},
    "MPNet": {"model_type": "mpnet"},
    "EmbeddingGemma": {"model_type": "gemma3_text", "use_bidirectional_attention": True}
    | {"num_key_value_heads": 2, "head_dim": 32, "sliding_window": 16}
    | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
}
DEFINED = "DistilBERT", "MPNet"
MODERN_BERT = "answerdotai/ModernBERT-base"
PASSAGES = random_prompts([1, 7, 9, 70, 150, 33])
OPTIONS = {"max_num_batched_tokens": 256, "max_logprobs": 20}
MEAN = {"pooler_config": PoolerConfig(seq_pooling_type="MEAN")}
each_family = pytest.mark.parametrize("family", ENCODERS)


def save(folder, family, kind=AutoModel, **options):
    config = AutoConfig.for_model(**ENCODERS[family] | SIZES | options)
    model = kind.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.data = random_values(name.lower(), parameter.shape)
    model.save_pretrained(folder)
    save_tokenizer(folder)
    if family == "ModernBERT":
        update_config(folder, deterministic_flash_attn=False)
    return model


def outputs(llm, task, passages=PASSAGES):
    prompts = [{"prompt_token_ids": each} for each in passages]
    results = llm.encode(prompts, pooling_task=task, use_tqdm=False)
    return torch.cat([torch.atleast_2d(each.outputs.data) for each in results])


def mean_embeddings(model, passages=PASSAGES):
    states = (model(torch.tensor([each])).last_hidden_state.mean(dim=1) for each in passages)
    return functional.normalize(torch.cat([*states]))


@shows("Float")
@each_family
def test_embeddings_in_float32(family, tmp_path, plugin_log):
    oracle = save(tmp_path, family)
    with engine(tmp_path, dtype="float32", **OPTIONS, **MEAN) as llm:
        assert (outputs(llm, "embed") - mean_embeddings(oracle)).abs().max() < 1e-5
    assert "runs on the fused decoder" in plugin_log.text


def test_nomic_bert_as_transformers_saves_it(tmp_path, monkeypatch):
    monkeypatch.setitem(ENCODERS, "NomicBERT", {"model_type": "nomic_bert"})
    oracle = save(tmp_path, "NomicBERT", layer_norm_eps=0.01)
    with engine(tmp_path, dtype="float32", **OPTIONS, **MEAN) as llm:
        assert (outputs(llm, "embed") - mean_embeddings(oracle)).abs().max() < 1e-5
    update_config(tmp_path, hidden_act="gelu")
    with pytest.raises(RefusalError, match="gates its MLP with gelu"), engine(tmp_path):
        pass


def test_nomic_bert_with_a_config_class_of_its_own(tmp_path):
    """It has the published keys alone."""
    oracle = save(tmp_path, "NomicBERT")
    (tmp_path / "own.py").write_text(
        "from transformers import GPT2Config\n"
        "class NomicBertConfig(GPT2Config):\n"
        "    model_type = 'nomic_bert'\n"
    )
    path = tmp_path / "config.json"
    config = json.loads(path.read_text()) | {"auto_map": {"AutoConfig": "own.NomicBertConfig"}}
    for key in "intermediate_size", "layer_norm_eps", "hidden_act":
        del config[key]
    path.write_text(json.dumps(config))
    with engine(tmp_path, dtype="float32", trust_remote_code=True, **OPTIONS, **MEAN) as llm:
        assert (outputs(llm, "embed") - mean_embeddings(oracle)).abs().max() < 1e-5


@shows("Int8")
@each_family
def test_int8_embeddings_are_close_and_the_same_in_any_batch(family, tmp_path, backend):
    oracle = save(tmp_path, family)
    as_served = {"calibration_tokens": 512, "largest_rotation": WIDE_ROTATION}
    model = quantize(tmp_path, tmp_path / "int8", **as_served)
    with engine(model, **OPTIONS, **MEAN) as llm:
        together = outputs(llm, "embed")
        with counted_ops(backend) as counts:
            alone = torch.cat([outputs(llm, "embed", [each]) for each in PASSAGES])
    assert (counts["int8_linear"], counts["linear"]) == (12 * len(PASSAGES), 0)
    assert torch.equal(alone, together)
    assert functional.cosine_similarity(together, mean_embeddings(oracle)).min() > 0.998


@pytest.mark.parametrize("family", [pytest.param("BERT", marks=slow), "ModernBERT"])
def test_embeddings_in_4_bits(family, tmp_path, backend):
    """ModernBERT's one table must not pass for a tied head."""
    oracle = save(tmp_path, family)
    model = quantize(tmp_path, tmp_path / "4-bit", bits=4, calibration_tokens=512)
    with engine(model, **OPTIONS, **MEAN) as llm, counted_ops(backend) as counts:
        actual = outputs(llm, "embed")
    assert counts["linear"] == counts["int8_linear"] == 0
    expected, plain = mean_embeddings(oracle), mean_embeddings(with_even_levels(oracle))
    ours, theirs = (functional.cosine_similarity(each, expected).min() for each in (actual, plain))
    assert ours > theirs


@pytest.mark.parametrize(
    "family", ["BERT", pytest.param("RoBERTa", marks=slow), "ModernBERT", *DEFINED]
)
def test_classifying_in_float32_and_in_int8(family, tmp_path, plugin_log):
    oracle = save(tmp_path, family, AutoModelForSequenceClassification, num_labels=3)
    expected, plain = (
        torch.cat([model(torch.tensor([each])).logits for each in PASSAGES]).softmax(-1)
        for model in (oracle, with_plain_int8(oracle))
    )
    # Random weights amplify rounding, so the bar is the worst error of a simulation.
    rounding = 2 * (plain - expected).abs().max()
    int8 = quantize(tmp_path, tmp_path / "int8", calibration_tokens=512)
    for model, dtype, error in ((tmp_path, "float32", 1e-4), (int8, "auto", rounding)):
        with engine(model, dtype=dtype, **OPTIONS) as llm:
            assert (outputs(llm, "classify") - expected).abs().max() < error
    assert "keeps vLLM's forward" not in plugin_log.text


@pytest.mark.parametrize(
    "family",
    [
        pytest.param("BERT", marks=slow),
        "ModernBERT",
        "DistilBERT",
        pytest.param("MPNet", marks=slow),
    ],
)
def test_classifying_tokens(family, tmp_path):
    """With this head, ModernBERT and its windows keep vLLM's forward."""
    oracle = save(tmp_path, family, AutoTokenClassifier, num_labels=3)
    expected = torch.cat([oracle(torch.tensor([each])).logits[0] for each in PASSAGES]).softmax(-1)
    with engine(tmp_path, dtype="float32", **OPTIONS) as llm:
        assert (outputs(llm, "token_classify") - expected).abs().max() < 1e-4


@slow
def test_a_published_classifier_of_sentiment():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    texts = ["A warm and funny film.", "It drags.", "It is long, though parts of it are fine."]
    inputs = AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    expected = AutoModelForSequenceClassification.from_pretrained(name)(**inputs).logits.softmax(-1)
    for options, error in (({"dtype": "float32"}, 1e-4), ({"quantization": "smoothquant"}, 0.02)):
        with engine(name, max_model_len=256, **options, **OPTIONS) as llm:
            actual = torch.tensor([x.outputs.probs for x in llm.classify(texts, use_tqdm=False)])
        assert (actual - expected).abs().max() < error


def test_robertas_context_leaves_out_its_unused_positions(tmp_path):
    save(tmp_path, "RoBERTa")
    assert ModelConfig(str(tmp_path)).max_model_len == 254
    with pytest.raises(ValueError, match="has positions for 254 tokens"):
        ModelConfig(str(tmp_path), max_model_len=255)


@slow
@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("BERT", EMBEDDER),
        ("RoBERTa", "FacebookAI/roberta-base"),
        ("ModernBERT", MODERN_BERT),
        ("DistilBERT", "distilbert/distilbert-base-uncased"),
        ("MPNet", "sentence-transformers/all-mpnet-base-v2"),
    ],
)
@shows("Float", real=True)
@shows("Int8", real=True)
def test_published_weights(family, name, tmp_path):
    tokenizer, oracle = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name)
    text = (Path(__file__).parents[2] / "support/held_out.txt").read_text()
    passages = [tokenizer.encode(text[:length]) for length in (20, 150, 800)]
    expected = mean_embeddings(oracle.requires_grad_(False), passages)
    options = {"runner": "pooling", "max_model_len": 256} | OPTIONS | MEAN
    with engine(name, dtype="float32", **options) as llm:
        assert (outputs(llm, "embed", passages) - expected).abs().max() < 1e-4
    with engine(name, quantization="smoothquant", **options) as llm:
        assert functional.cosine_similarity(outputs(llm, "embed", passages), expected).min() > 0.998


@slow
@shows("TP")
@pytest.mark.parametrize("family", ["BERT", "RoBERTa", "NomicBERT", *DEFINED])
def test_two_ranks(family, tmp_path):
    oracle = save(tmp_path, family)
    with engine(tmp_path, dtype="float32", tensor_parallel_size=2, **OPTIONS, **MEAN) as llm:
        assert (outputs(llm, "embed") - mean_embeddings(oracle)).abs().max() < 1e-5


@each_family
@shows("PP", result="Refused")
def test_pipeline_stages_are_refused(family, tmp_path):
    save(tmp_path, family)
    with pytest.raises((ValueError, NotImplementedError), match=r"(?i)pipeline"):
        EngineArgs(str(tmp_path), pipeline_parallel_size=2).create_engine_config()


@shows("TP", family="ModernBERT", result="Refused")
def test_modernbert_is_spread_as_replicas_and_not_as_ranks(tmp_path, monkeypatch):
    save(tmp_path, "ModernBERT")
    with pytest.raises(ValueError, match="tensor parallelism for ModernBERT"):
        EngineArgs(str(tmp_path), tensor_parallel_size=2).create_engine_config()
    monkeypatch.setattr(host, "node_count", lambda: 2)
    model = ModelConfig(str(tmp_path))
    assert set(recommended_split(model).values()) == {"--data-parallel-size 2"}
    # Weights that outgrow a node would call for stages, which vLLM refuses for this class.
    too_large = recommended_split(model, weight_bytes=host.total_memory())
    assert set(too_large.values()) == {"one worker, which is the default"}
