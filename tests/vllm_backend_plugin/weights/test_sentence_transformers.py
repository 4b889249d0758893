"""What sentence-transformers' files say is obeyed as that library does, or refused by name."""

import json
import shutil

import pytest
import torch
from torch.nn import functional
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from vllm import PoolingParams
from vllm.config import PoolerConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.exceptions import VLLMValidationError

from support.checkpoints import EMBEDDER, RERANKER, update_config
from support.engines import engine, quantize
from support.families import FAMILIES
from support.sentence_models import (
    DROPOUT,
    HELD_OUT,
    NORMALIZE,
    PROMPTS,
    TEXTS,
    WHOLE_PROMPTS,
    WIDTH,
    WITH_PROMPT,
    copy_of,
    dense,
    difference,
    embed,
    embedder,
    layer_norm,
    listing,
    modules,
    reranker,
    save_bert,
    score,
    write,
)
from vllm_backend_errors import RefusalError
from vllm_backend_plugin import cli
from vllm_backend_plugin.weights.sources.sentence_transformers.pipeline import pipeline_of

slow = pytest.mark.slow
MODEL, TRANSFORMER = "config_sentence_transformers.json", "sentence_bert_config.json"
MODES = ["lasttoken", "weightedmean", "mean_sqrt_len_tokens", "mean", "max", "cls"]
SWITCHES = ["cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens"]
SWITCHES = [f"pooling_mode_{each}" for each in (*SWITCHES, "weightedmean_tokens", "lasttoken")]
TRUNCATING = {"tokenization_kwargs": {"truncate_prompt_tokens": -1}}
ERROR = 2e-5
torch.manual_seed(0)
EVERY_LAYER = modules(
    dense(2 * WIDTH, 48),
    DROPOUT,
    NORMALIZE,
    dense(48, 48, "activation.GELU", use_residual=True, bias=False),
    layer_norm(48),
    dense(48, 24, "linear.Identity", use_residual=True),
    NORMALIZE,
    pooling_mode=["max", "mean"],
)
CASED = "google-bert/bert-base-cased"
TEMPLATE = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}\n{% endfor %}Answer</s>"


@pytest.fixture(scope="module")
def plain_bert(tmp_path_factory):
    torch.manual_seed(0)
    return save_bert(tmp_path_factory.mktemp("bert"), CASED)


@pytest.fixture
def bert(plain_bert, tmp_path):
    return shutil.copytree(plain_bert, tmp_path / "model")


def config_of(folder, **options):
    return EngineArgs(str(folder), **options).create_model_config()


def test_minilm_with_max_pooling_and_a_default_prompt(tmp_path):
    pooling = {"word_embedding_dimension": 384, "pooling_mode_max_tokens": True}
    copy_of(EMBEDDER, tmp_path, {"1_Pooling/config.json": pooling, MODEL: WITH_PROMPT})
    oracle = embedder(tmp_path)
    with engine(tmp_path, **WHOLE_PROMPTS) as llm:
        assert difference(embed(llm), oracle.encode(TEXTS)) < ERROR
        for name in "passage", "document":
            named = PoolingParams(extra_kwargs={"prompt_name": name})
            expected = oracle.encode(TEXTS, prompt_name=name)
            assert difference(embed(llm, pooling_params=named), expected) < ERROR
        ids = [{"prompt_token_ids": oracle.tokenizer.encode(each)} for each in TEXTS]
        assert difference(embed(llm, ids), oracle.encode(TEXTS, prompt="")) < ERROR
        with pytest.raises(VLLMValidationError, match=r"no prompt named 'x'.*query, document, pas"):
            embed(llm, pooling_params=PoolingParams(extra_kwargs={"prompt_name": "x"}))


CHECKPOINTS = {
    "every mode, without the prompt": modules(pooling_mode=MODES, include_prompt=False)
    | {MODEL: WITH_PROMPT | {"similarity_fn_name": "euclidean"}},
    "every switch, in lower case, cut from the left": modules(**dict.fromkeys(SWITCHES[::-1], True))
    | {
        MODEL: WITH_PROMPT | {"similarity_fn_name": "manhattan"},
        TRANSFORMER: {
            "max_seq_length": 24,
            "do_lower_case": True,
            "tokenizer_args": {"truncation_side": "left"},
        },
    },
    "every layer": EVERY_LAYER | {MODEL: {"truncate_dim": 10, "similarity_fn_name": "dot"}},
}
ONE_MODE = {
    f"{name}, include_prompt={included}": modules(NORMALIZE, include_prompt=included, **pooling)
    | {MODEL: WITH_PROMPT}
    for name, pooling in [
        *((mode, {"pooling_mode": mode}) for mode in MODES),
        *((switch, {switch: True}) for switch in SWITCHES),
        ("no switch", {SWITCHES[0]: False}),
    ]
    for included in (True, False)
}


@pytest.mark.parametrize(
    "name", [*CHECKPOINTS, *(pytest.param(name, marks=slow) for name in ONE_MODE)]
)
def test_embeddings_and_their_scores(name, bert):
    oracle = embedder(write(bert, (CHECKPOINTS | ONE_MODE)[name]))
    texts = [*TEXTS, "ΟΔΟΣ [SEP] [sep] İs", HELD_OUT]
    expected = oracle.encode(texts, convert_to_tensor=True)
    with engine(bert, **WHOLE_PROMPTS) as llm:
        actual = embed(llm, texts, **TRUNCATING)
        assert torch.equal(embed(llm, texts[:1]), actual[:1])
        scores = score(llm, texts[0], texts[1:], **TRUNCATING)
    assert difference(actual, expected) < ERROR * max(1, expected.abs().max())
    similarities = oracle.similarity(expected[:1], expected[1:])[0].tolist()
    assert scores == pytest.approx(similarities, rel=ERROR, abs=ERROR)


@slow
def test_a_model_as_the_library_saves_it_and_what_a_user_overrides(bert, tmp_path):
    oracle = embedder(write(bert, EVERY_LAYER))
    oracle.max_seq_length = 20
    oracle.save(str(saved := tmp_path / "saved"), safe_serialization=False, create_model_card=False)
    expected = oracle.encode(TEXTS, convert_to_tensor=True)
    with engine(saved, hf_overrides={"is_matryoshka": True}, **WHOLE_PROMPTS) as llm:
        assert difference(embed(llm, **TRUNCATING), expected) < ERROR
        shorter = embed(llm, pooling_params=PoolingParams(dimensions=5), **TRUNCATING)
        raw = embed(llm, pooling_params=PoolingParams(use_activation=False), **TRUNCATING)
    assert difference(shorter, functional.normalize(expected[:, :5])) < ERROR
    del oracle[-1]
    assert difference(raw, oracle.encode(TEXTS)) < ERROR

    assert config_of(saved, max_model_len=100).max_model_len == 100
    chosen = config_of(saved, pooler_config=PoolerConfig(pooling_type="CLS"))
    assert pipeline_of(chosen).embedding.pooling.modes == ("cls",)
    reused = PoolerConfig()
    for _ in range(2):
        pooling = pipeline_of(config_of(saved, pooler_config=reused)).embedding.pooling
        assert pooling.modes == ("max", "mean")


def test_a_length_beyond_the_positions_is_not_served(bert):
    write(bert, modules() | {TRANSFORMER: {"max_seq_length": 600}})
    assert config_of(bert).max_model_len == 512
    write(bert, {TRANSFORMER: {"max_seq_length": None}})
    assert config_of(bert).max_model_len == 512


def with_template(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = TEMPLATE
    tokenizer.model_max_length = 120
    tokenizer.save_pretrained(folder)


@slow
@pytest.mark.parametrize("chats", [False, True])
def test_a_decoder_whose_prefill_is_cut_and_cached(chats, tmp_path):
    """The template counts only where the library has saved that texts go through it."""
    FAMILIES["Qwen3"].save(tmp_path)
    with_template(tmp_path)
    modes = ["lasttoken"] if chats else ["weightedmean", "max"]
    write(tmp_path, modules(NORMALIZE, pooling_mode=modes, include_prompt=False))
    write(tmp_path, {MODEL: WITH_PROMPT})
    if chats:
        text = {"method": "forward", "method_output_name": "last_hidden_state"}
        modalities = {"text": text, "message": text | {"format": "flat"}}
        settings = {"modality_config": modalities, "module_output_name": "token_embeddings"}
        write(tmp_path, {TRANSFORMER: settings})
    texts = [each for each in TEXTS if each]
    expected = embedder(tmp_path).encode(texts)
    options = {"enable_chunked_prefill": True, "enable_prefix_caching": True, "dtype": "float32"}
    with engine(tmp_path, **options) as llm:
        for _ in range(2):
            assert difference(embed(llm, texts, **TRUNCATING), expected) < ERROR
        if not chats:
            with pytest.raises(VLLMValidationError, match=r"Input 1 .* 11 tokens of its prompt"):
                embed(llm, ["Hi", ""])


def transformer(**settings):
    return {TRANSFORMER: settings}


FIRST = ("Transformer", ""), ("Pooling", "1_Pooling")
CUSTOM = [{"path": "", "type": "custom_st.Transformer"}]
UNSUPPORTED = {
    **{
        f"{kind} as module 1": listing(FIRST[0], (kind, "1"), FIRST[1])
        for kind in ("WeightedLayerPooling", "LSTM", "CNN", "WordWeights", "SpladePooling")
    },
    "Router as module 2": listing(*FIRST, ("Router", "2")),
    "custom_st.Transformer as module 0": {"modules.json": CUSTOM},
    "Transformer, Dense, Pooling, and": listing(FIRST[0], ("Dense", "1"), FIRST[1]),
    "Transformer, and not one Pooling": listing(FIRST[0]),
    '"pooling_mode": "median"': modules(pooling_mode="median"),
    '"pooling_mode_new": true': modules(pooling_mode_new=True),
    '"module_input_name": "token': modules(dense(8, 8, module_input_name="token_embeddings")),
    '"activation_function": "mine.Tanh"': modules(dense(8, 8, activation_function="mine.Tanh")),
    '"activation_function": "torch.nn.modules.linear.Linear"': modules(
        dense(8, 8, "linear.Linear")
    ),
    '"model_type": "SparseEncoder"': {MODEL: {"model_type": "SparseEncoder"}},
    '"similarity_fn_name": "maxsim"': {MODEL: {"similarity_fn_name": "maxsim"}},
    "a reranker with a Pooling module": {MODEL: {"model_type": "CrossEncoder"}},
    '"transformer_task": "fill-mask"': transformer(transformer_task="fill-mask"),
    '"query_length": 32': transformer(query_length=32),
    '"config_args": {"is_decoder": true}': transformer(config_args={"is_decoder": True}),
    '"strip_accents": true': transformer(tokenizer_args={"strip_accents": True}),
    '"padding": "max_length"': transformer(processing_kwargs={"text": {"padding": "max_length"}}),
    '"method_output_name": "pooler_output"': transformer(
        modality_config={"text": {"method_output_name": "pooler_output"}}
    ),
    "an adapter that is not merged": {"adapter_config.json": {}},
}
DAMAGED = {
    "modules.json is not valid JSON": {"modules.json": "[{"},
    "modules.json must list modules": {"modules.json": [{"path": ""}]},
    "modules.json has a path that leaves": listing(FIRST[0], ("Pooling", "../1_Pooling")),
    "1_Pooling/config.json is missing": {"1_Pooling/config.json": None},
    "1_Pooling/config.json must hold a JSON object": {"1_Pooling/config.json": []},
    'cannot have "include_prompt": "no"': modules(include_prompt="no"),
    'cannot have "default_prompt_name": "x"': {MODEL: PROMPTS | {"default_prompt_name": "x"}},
    'cannot have "truncate_dim": 0': {MODEL: {"truncate_dim": 0}},
    'cannot have "max_seq_length": "9"': transformer(max_seq_length="9"),
    f"{TRANSFORMER} is not valid JSON": {TRANSFORMER: "{"},
    f"{MODEL} is not valid JSON": {MODEL: "{"},
    "head/0/config.json lacks dimension": modules(("LayerNorm", {}, None)),
    "StaticEmbedding as module 0": listing(("StaticEmbedding", "")) | {"config.json": None},
    "scores with a LogitScore module": listing(FIRST[0], ("LogitScore", "1"))
    | {MODEL: {"model_type": "CrossEncoder"}},
    "Router as module 0": listing(("Router", "")) | {"config.json": None},
    "keeps the transformer in 0_BERT": listing(("Transformer", "0_BERT"), FIRST[1])
    | {"config.json": {"__version__": "0.2.4"}},
}


@pytest.mark.parametrize("cause", UNSUPPORTED | DAMAGED)
def test_what_is_not_obeyed_is_refused_by_name(cause, bert):
    write(bert, modules() | (UNSUPPORTED | DAMAGED)[cause])
    with pytest.raises(RefusalError) as refusal:
        EngineArgs(str(bert)).create_engine_config()
    assert cause in str(refusal.value)
    if cause in UNSUPPORTED:
        remedy = json.loads(str(refusal.value).rpartition("--hf-overrides ")[2].strip("'."))
        assert pipeline_of(config_of(bert, hf_overrides=remedy)) is None


FITTING, WEIGHTS = modules(dense(WIDTH, 8)), "head/0/model.safetensors"


@slow
@pytest.mark.parametrize(
    ("cause", "files"),
    [
        ("do not fit a pooled vector of 32 values", modules(dense(16, 8))),
        ("model.safetensors is missing", FITTING | {WEIGHTS: None}),
        ("model.safetensors is cut short", FITTING | {WEIGHTS: "junk"}),
        ("does not fit the weights", FITTING | {WEIGHTS: dense(WIDTH, 9)[2]}),
    ],
)
def test_a_layer_that_cannot_be_loaded_is_not_passed_over(cause, files, bert):
    with pytest.raises(RefusalError, match=cause), engine(write(bert, files), **WHOLE_PROMPTS):
        pass


@slow
def test_a_quantized_checkpoint_keeps_every_file(bert, tmp_path):
    write(bert, EVERY_LAYER | {MODEL: WITH_PROMPT, TRANSFORMER: {"do_lower_case": True}})
    int8 = quantize(bert, tmp_path / "int8", calibration_tokens=512)
    with engine(int8, **WHOLE_PROMPTS) as llm:
        expected = embedder(bert).encode(TEXTS, convert_to_tensor=True)
        assert functional.cosine_similarity(embed(llm), expected).min() > 0.999


@slow
def test_minilm_in_int8_from_the_command_and_as_it_starts(tmp_path):
    files = modules(dense(768, 96), NORMALIZE, pooling_mode=["max", "mean"], include_prompt=False)
    source = copy_of(EMBEDDER, tmp_path / "float", files | {MODEL: WITH_PROMPT})
    expected = embedder(source).encode(TEXTS, convert_to_tensor=True)
    assert cli.run(["quantize", str(source), str(tmp_path / "int8")]) == 0
    for model in source, tmp_path / "int8":
        with engine(model, quantization="smoothquant", **WHOLE_PROMPTS) as llm:
            assert functional.cosine_similarity(embed(llm), expected).min() > 0.998


def cross_encoder(**settings):
    return listing(FIRST[0]) | {
        MODEL: {"model_type": "CrossEncoder"} | settings,
        TRANSFORMER: {"transformer_task": "sequence-classification", "do_lower_case": True},
    }


SHORT_AND_FROM_THE_LEFT = {"model_max_length": 20, "truncation_side": "left"}
SIGMOID, TANH = "torch.nn.Sigmoid", "torch.nn.modules.activation.Tanh"


@pytest.mark.parametrize(
    ("labels", "config", "files"),
    [
        (1, {"problem_type": "regression"}, cross_encoder(activation_fn=TANH, **WITH_PROMPT)),
        pytest.param(3, {"sentence_transformers": {"activation_fn": SIGMOID}}, {}, marks=slow),
        pytest.param(3, {}, cross_encoder(), marks=slow),
        pytest.param(1, {"problem_type": "regression"}, cross_encoder(), marks=slow),
        pytest.param(1, {"sbert_ce_default_activation_function": TANH}, {}, marks=slow),
        pytest.param(1, {}, {"tokenizer_config.json": SHORT_AND_FROM_THE_LEFT}, marks=slow),
    ],
)
def test_a_rerankers_activation_and_prompt(labels, config, files, tmp_path):
    save_bert(tmp_path, CASED, AutoModelForSequenceClassification, num_labels=labels)
    update_config(write(tmp_path, files), **config)
    oracle, query = reranker(tmp_path), "How do Bees talk?"
    with engine(tmp_path, **WHOLE_PROMPTS) as llm:
        if labels == 1:
            actual = score(llm, query, TEXTS, **TRUNCATING)
            pairs = [(query, each) for each in TEXTS]
        else:  # vLLM takes pairs only with one label, so this is given tokens, and no types.
            pairs = [(query, "")]
            ids = {"prompt_token_ids": oracle.tokenizer([query], [""])["input_ids"][0]}
            actual = [llm.classify(ids, use_tqdm=False)[0].outputs.probs]
            oracle.tokenizer.model_input_names = ["input_ids", "attention_mask"]
    assert difference(actual, oracle.predict(pairs)) < ERROR


@slow
def test_a_rerankers_template_keeps_its_ending_when_truncated(tmp_path):
    config = FAMILIES["Qwen3"].save(tmp_path).config
    config.num_labels = 1
    AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path)
    with_template(tmp_path)
    oracle = reranker(tmp_path)
    oracle.save(str(tmp_path), create_model_card=False)
    with engine(tmp_path, **WHOLE_PROMPTS) as llm:
        actual = score(llm, "Why?", TEXTS, **TRUNCATING)
    assert difference(actual, oracle.predict([("Why?", each) for each in TEXTS])) < ERROR


@pytest.fixture(scope="module")
def minilm_reranker():
    with engine(RERANKER, **WHOLE_PROMPTS) as llm:
        yield llm


@pytest.mark.parametrize("side", [None, "right", "left"])
def test_a_truncated_pair_and_an_empty_text(side, minilm_reranker):
    """Slicing the tokens would lose the last [SEP], and so would taking "" for no document."""
    options = {"truncation_side": side} if side else {}
    oracle = reranker(RERANKER, max_length=32, processor_kwargs=options)
    # Where both are cut, the longer text gets the odd token.
    texts = ["How do bees talk?", "", HELD_OUT[:90], HELD_OUT[100:], HELD_OUT]
    pairs = [(query, document) for query in texts for document in texts]
    truncating = {"tokenization_kwargs": {"truncate_prompt_tokens": 32} | options}
    actual = score(minilm_reranker, *map(list, zip(*pairs, strict=True)), **truncating)
    assert difference(actual, oracle.predict(pairs)) < 1e-4
    assert score(minilm_reranker, texts[0], "") == pytest.approx([actual[1]], abs=1e-5)
