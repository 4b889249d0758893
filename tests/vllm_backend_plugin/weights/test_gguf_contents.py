"""What is read from files that llama.cpp wrote is the model that they were made from."""

import json
import re
from hashlib import sha256

import gguf
import numpy as np
import pytest
import torch
from transformers import AutoTokenizer
from vllm.engine.arg_utils import EngineArgs
from vllm.plugins import load_general_plugins
from vllm.tokenizers import cached_tokenizer_from_config

from support.checkpoints import SMOLLM, oracle_logprobs
from support.engines import random_prompts
from support.gguf_models import (
    CHAT,
    EVERY_TYPE,
    FIXTURES,
    ORIGINALS,
    TEXTS,
    decoded,
    dequantized_llama,
    fixture,
    rebuilt_from_config,
    rewritten,
    stored_weights,
    weights_of,
)
from vllm_backend_models.gguf import parameters
from vllm_backend_models.gguf.blocks import FLOAT_TYPES, QUANTIZED_TYPES, repack
from vllm_backend_models.gguf.model import open_model
from vllm_backend_plugin.weights.gguf_folders import tokenizer_folder
from vllm_backend_plugin.weights.sources.gguf.config import (
    adopted_config,
    generation_config,
    own_config,
)

TOKEN_IDS = json.loads((FIXTURES / "token_ids.json").read_text())


def assert_same(stored, expected):
    actual = dict(stored)
    assert actual.keys() == expected.keys()
    assert [
        name for name in expected if not torch.equal(actual[name].float(), expected[name])
    ] == []


# The package cannot dequantize those two.
@pytest.mark.parametrize("type_name", sorted(QUANTIZED_TYPES.keys() - {"Q1_0", "Q2_0"}))
def test_any_block_is_repacked_to_the_bits_that_gguf_dequantizes(type_name):
    kind = gguf.GGMLQuantizationType[type_name]
    block_bytes = gguf.GGML_QUANT_SIZES[kind][1]
    blocks = np.random.default_rng(0).integers(0, 256, (6000, block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        blocks = blocks[np.isfinite(gguf.dequantize(blocks, kind)).all(axis=1)]
    stored = blocks[:4500].reshape(1500, 3 * block_bytes)
    expected = torch.from_numpy(gguf.dequantize(stored, kind))
    assert torch.equal(
        decoded(repack(type_name, stored)).view(torch.int32), expected.view(torch.int32)
    )


def test_a_file_with_fused_queries_keys_and_values_is_the_same_model():
    """Gemma4's heads have two sizes, and its config depends on whether it has values."""
    path, original = FIXTURES.with_name("gguf-types") / "gemma4-fused-qkv.gguf", ORIGINALS["gemma4"]
    assert {"blk.0.attn_qkv.weight", "blk.1.attn_qkv.weight"} <= open_model(path).tensors.keys()
    assert_same(stored_weights(path), weights_of(original.model()))
    assert own_config(open_model(path))["attention_k_eq_v"] is False


def test_every_type_that_llama_cpp_wrote_is_read_exactly(monkeypatch):
    monkeypatch.setattr(
        parameters, "_WEIGHTS_AT_A_TIME", 7 * 256
    )  # Each then takes several pieces.
    path = fixture("every-type")
    assert_same(stored_weights(path), weights_of(dequantized_llama(path, EVERY_TYPE.config())))


def test_the_narrow_types_have_the_bits_that_llama_cpp_dequantizes():
    path = fixture("narrow-types")
    tensors = open_model(path).tensors
    weights = {name: parameters.Parameter.of(x).widened().read(None) for name, x in tensors.items()}
    digests = {name: sha256(each.numpy()).hexdigest() for name, each in weights.items()}
    assert digests == json.loads(path.with_suffix(".json").read_text())
    both = *tensors.values(), *open_model(fixture("every-type")).tensors.values()
    assert {each.type_name for each in both} == {*QUANTIZED_TYPES, *FLOAT_TYPES} - {"NVFP4"}


@pytest.mark.parametrize("name", ORIGINALS)
def test_the_converters_changes_to_the_weights_are_undone(name):
    assert_same(stored_weights(fixture(name)), weights_of(ORIGINALS[name].model()))


@pytest.mark.parametrize("name", ORIGINALS)
def test_the_config_gives_the_originals_answers(name):
    rebuilt = rebuilt_from_config(fixture(name), original := ORIGINALS[name].model())
    for tokens in random_prompts((20, 150)):  # LongRoPE has factors for each.
        error = oracle_logprobs(rebuilt, tokens) - oracle_logprobs(original, tokens)
        assert error.abs().max() < 1e-4


@pytest.mark.parametrize("name", ORIGINALS)
def test_the_originals_config_fits_the_file(name):
    original = json.loads(ORIGINALS[name].config().to_json_string())
    original["attn_implementation"] = "flash_attention_2"  # No such kernel is looked for.
    for given in original, {"model_type": "with_images", "text_config": original}:
        adopted = adopted_config(open_model(fixture(name)), given, "original")
        assert adopted["architectures"] == [type(ORIGINALS[name].model()).__name__]


@pytest.mark.parametrize(("name", "layers"), [("gemma2", 46), ("gemma3", 62)])
def test_the_largest_gemma_scales_its_queries_by_their_share_of_the_width(tmp_path, name, layers):
    layer = [each for each in gguf.GGUFReader(fixture(name)).tensors if ".0." in each.name]
    more = {
        each.name.replace(".0.", f".{index}."): (each.data, each.tensor_type)
        for index in range(2, layers)
        for each in layer
    }
    path = rewritten(fixture(name), tmp_path / "27b.gguf", {f"{name}.block_count": layers}, more)
    assert own_config(open_model(path))["query_pre_attn_scalar"] == 32 // 4


def stored_tensors(name):
    return {each.name: each for each in gguf.GGUFReader(fixture(name)).tensors}


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3-next", "deepseek-v3", "granite4"])
def test_float_matrices_are_restored_as_quantized_ones_are(tmp_path, name):
    floats = {
        key: (gguf.dequantize(each.data, each.tensor_type), gguf.GGMLQuantizationType.F32)
        for key, each in stored_tensors(name).items()
    }
    path = rewritten(fixture(name), tmp_path / "floats.gguf", tensors=floats)
    assert_same(stored_weights(path), weights_of(ORIGINALS[name].model()))


def test_an_early_deepseek_file_has_its_expansions_whole(tmp_path):
    original, kind = ORIGINALS["deepseek-v2"].model(), gguf.GGMLQuantizationType.F32
    changes = {key: None for key in stored_tensors("deepseek-v2") if re.search("_[kv]_b", key)}
    for index, layer in enumerate(original.model.layers):
        changes[f"blk.{index}.attn_kv_b.weight"] = (
            layer.self_attn.kv_b_proj.weight.data.numpy(),
            kind,
        )
    sizes = {"key_length": 48, "value_length": 64, "key_length_mla": None, "value_length_mla": None}
    settings = {f"deepseek2.attention.{key}": size for key, size in sizes.items()}
    path = rewritten(fixture("deepseek-v2"), tmp_path / "early.gguf", settings, changes)
    assert own_config(open_model(path))["v_head_dim"] == 64
    assert_same(stored_weights(path), weights_of(original))


@pytest.mark.parametrize("name", ["deepseek-v3"])
def test_the_dtype_holds_a_quantized_matrix_that_is_served_in_floats(name):
    assert own_config(open_model(fixture(name)))["dtype"] == "float32"


def test_a_granite_4_without_mamba2_is_a_granite(tmp_path):
    settings = {"attention.head_count_kv": [2, 2], "ssm.state_size": 128, "expert_count": 0}
    settings |= {"feed_forward_length": 7, "expert_shared_feed_forward_length": 96}
    settings = {f"granite.{key}": value for key, value in settings.items()}
    path = rewritten(fixture("granite"), tmp_path / "micro.gguf", settings)
    assert own_config(open_model(path)) == own_config(open_model(fixture("granite")))


def test_the_text_of_mistral_small_3_is_a_mistral(tmp_path):
    stored = open_model(fixture("ministral3")).metadata
    settings = {key: None for key in stored if "rope.scaling" in key or "temperature" in key}
    config = own_config(open_model(rewritten(fixture("ministral3"), tmp_path / "s.gguf", settings)))
    assert (config["architectures"], config["sliding_window"]) == (["MistralForCausalLM"], None)


def test_an_early_gpt_oss_file_still_has_its_yarn_untruncated(tmp_path):
    key = "gpt-oss.rope.scaling.yarn_truncate"
    path = rewritten(fixture("gpt-oss"), tmp_path / "early.gguf", {key: None})
    assert own_config(open_model(path))["rope_parameters"]["truncate"] is False


def served_tokenizer(path):
    load_general_plugins()
    return cached_tokenizer_from_config(EngineArgs(str(path)).create_model_config())


@pytest.mark.parametrize("name", TOKEN_IDS)
def test_token_ids_and_chats_are_the_originals(name):
    tokenizer, expected = served_tokenizer(fixture(name)), TOKEN_IDS[name]
    assert [tokenizer.encode(text) for text in TEXTS] == expected["texts"]
    chat = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, tokenize=False)
    assert chat == expected["chat"]
    assert tokenizer.batch_decode(expected["texts"][:2], skip_special_tokens=True) == TEXTS[:2]
    last = tokenizer.decode(expected["texts"][-1], skip_special_tokens=True)
    is_shown = not name.startswith("gemma4")  # Its original has only special added tokens.
    assert ("<think>" in last, "<|im_start|>" in last) == (is_shown, False)


def test_a_real_vocabulary_gives_its_tokenizers_ids(tmp_path):
    original = AutoTokenizer.from_pretrained(SMOLLM)
    merges = json.loads(original.backend_tokenizer.to_str())["model"]["merges"]
    tokens = original.convert_ids_to_tokens(range(len(original)))
    settings = {
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [
            3 if index in original.added_tokens_decoder else 1 for index in range(len(tokens))
        ],
        "tokenizer.ggml.merges": list(map(" ".join, merges)),
    }
    path = rewritten(fixture("qwen3-moe"), tmp_path / "smollm.gguf", settings)
    ours = AutoTokenizer.from_pretrained(tokenizer_folder(open_model(path)))
    texts = [*TEXTS, (FIXTURES.parent / "write_gguf.py").read_text()]
    assert ours(texts).input_ids == original(texts).input_ids


def test_smollm3_takes_a_word_of_its_vocabulary_whole(tmp_path):
    path = rewritten(
        fixture("smollm3"), tmp_path / "unmerged.gguf", {"tokenizer.ggml.merges": ["h e"]}
    )
    tokenizer = served_tokenizer(path)
    word = next(x for x in tokenizer.get_vocab() if len(x) > 2 and x.isascii() and x.isalpha())
    assert tokenizer.tokenize(word) == [word]


def test_a_template_for_tools_is_kept_beside_the_usual_one(tmp_path):
    settings = {"tokenizer.chat_template.tool_use": "{{ tools[0].name }}"}
    tokenizer = served_tokenizer(rewritten(fixture("llama"), tmp_path / "tools.gguf", settings))
    assert tokenizer.apply_chat_template(CHAT, tools=[{"name": "add"}], tokenize=False) == "add"
    assert "Hello there" in tokenizer.apply_chat_template(CHAT, tokenize=False)


@pytest.mark.parametrize(
    ("name", "ends"),
    [
        ("llama", ["</s>", "<|im_end|>", "<|end|>"]),
        ("gpt-oss", ["</s>", "<|im_end|>", "<|return|>", "<|call|>"]),
    ],
)
def test_the_ends_of_a_turn_and_the_sampling_defaults_are_kept(name, ends):
    config = generation_config(open_model(fixture(name)))
    assert served_tokenizer(fixture(name)).convert_ids_to_tokens(config["eos_token_id"]) == ends
    assert (config["temperature"], config["top_k"]) == (0.6, 20)
