"""What a GGUF file says beside its weights is obeyed, as llama.cpp obeys it."""

import json
import shutil
from dataclasses import replace

import gguf
import huggingface_hub
import pytest
import torch
from jinja2 import TemplateError
from transformers import AutoTokenizer
from vllm.config import PoolerConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.transformers_utils.repo_utils import hf_api

from support.engines import counted_ops, engine, generate, largest_error, random_prompts, run_scored
from support.gguf_models import FIXTURES, ORIGINALS, fixture, rewritten, with_rounded_inputs
from support.hub import hub
from vllm_backend_errors import RefusalError
from vllm_backend_models.gguf.model import open_model
from vllm_backend_models.gguf.settings import ModelSettings
from vllm_backend_plugin.startup.arguments import checked_config
from vllm_backend_plugin.weights.gguf_folders import tokenizer_folder
from vllm_backend_plugin.weights.sources.gguf.architectures import architecture_of
from vllm_backend_plugin.weights.sources.gguf.config import generation_config, own_config
from vllm_backend_plugin.weights.sources.gguf.locating import find_gguf

NAMED_CHATS = json.loads((FIXTURES / "named_chats.json").read_text())
VOCABULARY = "tokenizer.ggml."


@pytest.fixture
def changed(tmp_path):
    """Writes a fixture again, with other settings."""
    return lambda name, settings: rewritten(fixture(name), tmp_path / "model.gguf", settings)


def config_of(model, **options):
    return checked_config(EngineArgs(str(model), **options)).model_config


def tokenizer_of(path):
    return AutoTokenizer.from_pretrained(tokenizer_folder(open_model(path)))


def stored(name, key):
    return gguf.GGUFReader(fixture(name)).fields[key].contents()


def renamed(name, index, token, kind=gguf.TokenType.NORMAL):
    """Returns the settings that give one token another text and type."""
    tokens, types = (stored(name, VOCABULARY + key) for key in ("tokens", "token_type"))
    tokens[index], types[index] = token, int(kind)
    return {f"{VOCABULARY}tokens": tokens, f"{VOCABULARY}token_type": types}


def test_a_file_with_a_pooling_type_gives_embeddings(tmp_path):
    first, *others = open_model(fixture("qwen3")).parts
    path = rewritten(first, tmp_path / first.name, {"qwen3.pooling_type": 1})
    for part in others:
        shutil.copy(part, tmp_path)
    oracle, prompts = with_rounded_inputs(ORIGINALS["qwen3"].model()).model, random_prompts((7, 70))
    with engine(path, dtype="float32", max_num_batched_tokens=256) as llm:
        results = llm.embed([{"prompt_token_ids": each} for each in prompts], use_tqdm=False)
    for prompt, result in zip(prompts, results, strict=True):
        with torch.no_grad():
            mean = oracle(torch.tensor([prompt])).last_hidden_state[0].mean(dim=0)
        assert (torch.tensor(result.outputs.embedding) - mean / mean.norm()).abs().max() < 5e-3


def test_the_pooling_type_holds_with_another_config_and_yields_to_the_user(changed, tmp_path):
    def pooling(number, **options):
        config = config_of(changed("qwen2", {"qwen2.pooling_type": number}), **options)
        return config.pooler_config and config.pooler_config.seq_pooling_type

    assert [pooling(number) for number in range(4)] == [None, "MEAN", "CLS", "LAST"]
    ORIGINALS["qwen2"].config().save_pretrained(tmp_path)
    assert pooling(1, hf_config_path=str(tmp_path)) == "MEAN"
    assert pooling(1, pooler_config=PoolerConfig(use_activation=False)) == "MEAN"
    assert pooling(1, pooler_config=PoolerConfig(pooling_type="LAST")) == "LAST"
    assert pooling(1, runner="generate") is None


def test_gemma4_never_samples_its_suppressed_tokens_and_always_begins_with_bos(changed, backend):
    suppressed = [token for token in range(403) if token % 50 != 49]
    settings = {"suppress_tokens": [-1, *suppressed], "add_bos_token": False}
    path = changed("gemma4", {VOCABULARY + key: value for key, value in settings.items()})
    with engine(path, max_model_len=64) as llm:
        params = {"temperature": 2, "seed": 0, "max_tokens": 30, "ignore_eos": True}
        (scored,) = generate(llm, ["Hi"], logprobs=0, **params)
        generate(llm, ["Hi"], **params)  # It records the graph that holds the sampler.
        with counted_ops(backend) as counts:
            (result,) = generate(llm, ["Hi"], **params)
    assert result.outputs[0].token_ids == scored.outputs[0].token_ids
    assert counts["sample"] == 1
    assert {token % 50 for token in result.outputs[0].token_ids} == {49}
    assert result.prompt_token_ids[0] == stored("gemma4", f"{VOCABULARY}bos_token_id")


def test_a_normal_end_token_a_window_and_a_context_without_limit(changed):
    settings = {"llama.attention.sliding_window": 20, "llama.context_length": 2**31 - 1}
    path = changed("mistral", settings | renamed("mistral", 399, "<|eot_id|>"))
    original = ORIGINALS["mistral"].model()
    original.config.sliding_window = 20
    with engine(path, dtype="float32", kv_cache_memory_bytes=1 << 20) as llm:
        assert largest_error(run_scored(llm, random_prompts((70,))), original) < 1e-4
        (result,) = generate(llm, ["a<|eot_id|>"], max_tokens=5, logit_bias={399: 100})
        assert llm.model_config.max_model_len <= 1 << 20
    (answer,) = result.outputs
    assert (list(answer.token_ids), answer.finish_reason, answer.text) == ([399], "stop", "")
    assert result.prompt_token_ids[-1] == 399


@pytest.mark.parametrize("name", ["llama", "qwen2", "gemma3"])
def test_a_context_without_limit_gets_tables_of_a_bounded_size(changed, name):
    path = changed(name, {f"{name}.context_length": 2**31 - 1})
    config = config_of(path)
    assert 1 << 17 <= config.max_model_len == config.hf_config.max_position_embeddings <= 1 << 20
    assert config.hf_config.rope_parameters.get("original_max_position_embeddings", 0) <= 1 << 20
    longer = config_of(path, max_model_len=1_100_000)
    assert longer.max_model_len == longer.hf_config.max_position_embeddings == 1_100_000


@pytest.mark.parametrize(
    ("token", "kind", "ends"),
    [
        ("<end_of_utterance>", gguf.TokenType.NORMAL, True),
        ("<|file_sep|>", gguf.TokenType.CONTROL, True),
        ("<|reserved|>", gguf.TokenType.CONTROL, False),
    ],
)
def test_end_tokens_are_known_by_sight(changed, token, kind, ends):
    path = changed("mistral", renamed("mistral", 399, token, kind))
    assert (399 in generation_config(open_model(path))["eos_token_id"]) == ends


def test_a_tag_of_html_is_no_end_token(changed):
    tag = stored("qwen2", f"{VOCABULARY}tokens").index("</s>")
    roles = {f"{VOCABULARY}eos_token_id": 5, f"{VOCABULARY}fim_sep_token_id": 7}
    for kind, ends in (gguf.TokenType.NORMAL, False), (gguf.TokenType.CONTROL, True):
        path = changed("qwen2", roles | renamed("qwen2", tag, "</s>", kind))
        stops = generation_config(open_model(path))["eos_token_id"]
        assert (stops[:2], tag in stops) == ([5, 7], ends)


@pytest.mark.parametrize("name", NAMED_CHATS["prompts"])
def test_a_named_template_gives_llama_cpps_prompt(changed, name):
    tokenizer = tokenizer_of(changed("mistral", {"tokenizer.chat_template": name}))
    options = {"add_generation_prompt": True, "tokenize": False}
    prompt = tokenizer.apply_chat_template(NAMED_CHATS["messages"], **options)
    assert prompt == "<s>" + NAMED_CHATS["prompts"][name]
    with pytest.raises(TemplateError, match=r"no place for tools.*--chat-template"):
        tokenizer.apply_chat_template(NAMED_CHATS["messages"], tools=[{"name": "add"}])


def test_an_unknown_name_of_a_template_is_no_prompt(changed):
    tokenizer = tokenizer_of(changed("mistral", {"tokenizer.chat_template": 'vi"cuna'}))
    with pytest.raises(TemplateError, match=r'only the name vi"cuna\. .*--chat-template'):
        tokenizer.apply_chat_template(NAMED_CHATS["messages"])


@pytest.mark.parametrize(
    ("key", "text", "normalized"),
    [
        ("normalizer.lowercase", "The FOX", "the fox"),
        ("normalizer.strip_accents", "caf\u00e9", "cafe"),
        ("normalizer.nfc", "cafe\u0301", "caf\u00e9"),
        ("remove_extra_whitespaces", "  a   b ", "a b"),
    ],
)
@pytest.mark.parametrize("name", ["llama", "phi3"])
def test_text_is_normalized_as_the_file_says(changed, name, key, text, normalized):
    plain, own = tokenizer_of(fixture(name)), tokenizer_of(changed(name, {VOCABULARY + key: True}))
    assert own.encode(text) == plain.encode(normalized) != plain.encode(text)


@pytest.mark.slow
def test_granite_3_1_cuts_words_as_its_own_tokenizer(changed):
    original = AutoTokenizer.from_pretrained("ibm-granite/granite-3.1-1b-a400m-instruct")
    path = changed("granite", {f"{VOCABULARY}pre": "refact", "granite.context_length": 131072})
    cuts = (each.backend_tokenizer.pre_tokenizer for each in (tokenizer_of(path), original))
    ours, theirs = (each.pre_tokenize_str("x =   12\n\n\n345") for each in cuts)
    assert ours == theirs


@pytest.mark.parametrize(
    ("settings", "defaults"),
    [
        ({"temp": -1.0, "top_k": -1}, {"temperature": 0, "top_k": 0}),
        ({"top_p": 0.9, "sequence": "temp;top-p"}, {"temperature": 0.6, "top_k": 0, "top_p": 0.9}),
        ({"penalty_repeat": 1.5, "penalty_last_n": 0}, {"temperature": 0.6, "top_k": 20}),
        (
            {"penalty_repeat": 1.5, "penalty_last_n": -1, "mirostat": 0, "mirostat_tau": 5.0},
            {"temperature": 0.6, "top_k": 20, "repetition_penalty": 1.5},
        ),
    ],
)
def test_sampling_defaults(changed, settings, defaults):
    path = changed("qwen2", {f"general.sampling.{key}": value for key, value in settings.items()})
    assert config_of(path).get_diff_sampling_param() == defaults


def test_sampling_that_vllm_lacks_may_be_set_aside(changed):
    path = changed("qwen2", {"general.sampling.mirostat": 2})
    assert config_of(path, generation_config="vllm").get_diff_sampling_param() == {}


def config_with(name, settings):
    """Reads the settings of a model that is too large to write. None removes one."""
    model = open_model(fixture(name))
    prefix = model.metadata["general.architecture"]
    metadata = model.metadata | {f"{prefix}.{key}": value for key, value in settings.items()}
    model = replace(model, metadata={x: y for x, y in metadata.items() if y is not None})
    return architecture_of(model).config(ModelSettings(model))


@pytest.mark.parametrize(("base", "window"), [(10_000.0, 4096), (1e6, None), (500_000.0, None)])
def test_only_the_first_mistral_7b_has_a_window(base, window):
    sizes = {"embedding_length": 4096, "feed_forward_length": 14336, "context_length": 32768}
    config = config_with("mistral", sizes | {"rope.freq_base": base, "rope.scaling.factor": None})
    assert (config["sliding_window"], config.get("model_type")) == (window, window and "mistral")


@pytest.mark.parametrize(
    ("width", "experts", "groups"), [(5120, 160, (8, 3)), (7168, 256, (8, 4)), (2048, 64, (1, 1))]
)
def test_an_early_deepseek_file_gets_the_published_groups(width, experts, groups):
    early = dict.fromkeys(["expert_group_count", "expert_group_used_count"])
    config = config_with(
        "deepseek-v3", early | {"embedding_length": width, "expert_count": experts}
    )
    assert (config["n_group"], config["topk_group"]) == groups


def test_a_false_or_a_zero_means_what_it_does_to_llama_cpp():
    assert config_with("qwen3-moe", {"expert_weights_norm": False})["norm_topk_prob"] is False
    assert config_with("granite4", {"logit_scale": 0.0})["logits_scaling"] == 1
    assert config_with("deepseek-v3", {"expert_weights_scale": 0.0})["routed_scaling_factor"] == 1


@pytest.mark.parametrize(
    ("name", "assumption"),
    [
        *(
            (name, "attention has no sliding window")
            for name in ("mistral", "mixtral", "smollm3", "qwen2", "qwen3")
        ),
        ("gemma2", "query_pre_attn_scalar is 16"),
        ("gemma3", "one layer in 6 sees the whole context"),
        ("qwen3-moe", "norm_topk_prob"),
        ("qwen3-next", "norm_topk_prob"),
        ("ministral3", "mscale is 1"),
        ("deepseek-v2", "mscale equals its mscale_all_dim"),
        ("granite4", "attention has no rotary"),
    ],
)
def test_what_is_assumed_is_logged(plugin_log, name, assumption):
    own_config(open_model(fixture(name)))
    (line,) = set(plugin_log.messages)
    assert assumption in line
    assert "--hf-config-path" in line


@pytest.mark.parametrize("status", [503, 429, 404])
def test_a_downloaded_model_starts_at_once_whatever_the_hub_answers(tmp_path, monkeypatch, status):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    options, requests = {"revision": None, "token": False}, []
    with hub({"model-Q4_K_M.gguf": fixture("llama").read_bytes()}) as url:
        monkeypatch.setattr(hf_api(), "endpoint", url)
        downloaded = find_gguf("owner/repo:Q4_K_M", **options)
    with hub({}, status, requests) as url:
        monkeypatch.setattr(hf_api(), "endpoint", url)
        assert find_gguf("owner/repo:Q4_K_M", **options) == downloaded
        assert len(requests) == 1
        for other in "owner/repo:Q8_0", "owner/other:Q4_K_M":
            with pytest.raises(RefusalError, match=f"not been downloaded, .* answers {status}"):
                find_gguf(other, **options)
