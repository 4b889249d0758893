"""With speculation, every request gets the tokens and log-probabilities that it does without."""

import json
import shutil
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm import SamplingParams
from vllm.engine.arg_utils import EngineArgs
from vllm.lora.request import LoRARequest
from vllm.sampling_params import BeamSearchParams
from vllm.usage.usage_lib import UsageContext

from support.adapters import save_adapter
from support.checkpoints import VOCABULARY, oracle_logprobs, save_tiny, update_config
from support.engines import counted_ops, engine, generate, quantize
from support.families import FAMILIES
from support.gguf_models import fixture
from support.images import save_qwen2_vl
from support.speculation import FEW, PROMPTS, answers, drafted_and_accepted, metric

pytestmark = pytest.mark.usefixtures("drafts_are_free")

OPTIONS = {"enable_lora": True, "max_model_len": 128, "disable_log_stats": False}


def ngram():
    return {"method": "ngram", "num_speculative_tokens": 4}


def draft(model):
    return {"model": str(model), "num_speculative_tokens": 4}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("speculation")
    save_adapter(folder / "adapter", save_tiny(folder / "float", "llama"), ("q_proj", "down_proj"))
    for bits in (8, 4):
        quantize(folder / "float", folder / str(bits), bits=bits)
    return folder


@pytest.mark.parametrize(("bits", "draft_bits"), [("8", "8"), ("4", None)])
def test_every_request_gets_the_same_answer(folder, bits, draft_bits, backend):
    adapter = LoRARequest("adapter", 1, str(folder / "adapter"))
    with engine(folder / bits, **OPTIONS) as llm:
        expected = answers(llm, adapter)
    assert {"stop", "length", "error"} == {each[4] for each in expected}

    # A random model surely repeats some token, but may never repeat a pair.
    lookup = ngram() | {"prompt_lookup_min": 1, "prompt_lookup_max": 8}
    speculation = draft(folder / draft_bits) if draft_bits else lookup
    # A step is too short for every request's drafts, as it is by default.
    tight = {"num_gpu_blocks_override": 10, "speculative_config": speculation, "max_num_seqs": 16}
    with engine(folder / bits, **OPTIONS, **tight) as llm:
        assert answers(llm, adapter) == expected
        assert metric(llm, "num_preemptions")
        assert answers(llm, adapter, together=False) == expected
        assert metric(llm, "prefix_cache_hits")
        drafted, accepted = drafted_and_accepted(llm)
        assert drafted > accepted > 100

        # Steps that draft and steps that verify are replayed, so Python runs only the prompt's.
        repeating = {"temperature": 0, "max_tokens": 60, "ignore_eos": True}
        generate(llm, [PROMPTS[1]], **repeating)
        with counted_ops(backend) as counts:
            generate(llm, [PROMPTS[1]], **repeating)
        assert counts["paged_attention"] == 3
        assert drafted_and_accepted(llm)[0] > drafted


def test_a_model_that_drafts_for_itself_is_always_right(folder):
    """So its cache follows prefix caching and preemption, and it draws with the request's seed."""
    options = {"num_gpu_blocks_override": 10, "max_model_len": 128, "disable_log_stats": False}
    with engine(folder / "8", **options, speculative_config=draft(folder / "8")) as llm:
        generate(llm, PROMPTS * 2, seed=0, top_p=0.9, max_tokens=50, ignore_eos=True)
        drafted, accepted = drafted_and_accepted(llm)
        assert drafted == accepted > 300
        assert metric(llm, "num_preemptions")
        assert metric(llm, "prefix_cache_hits")


def with_more_rows(source, folder):
    """Its 61 tokens of padding are often chosen, and each then reads as the last real one."""
    shutil.copytree(source, folder)
    tensors = load_file(folder / "model.safetensors")
    table, head = tensors["model.embed_tokens.weight"], tensors["lm_head.weight"]
    tensors["model.embed_tokens.weight"] = torch.cat([table, table[-1:].expand(61, -1)])
    tensors["lm_head.weight"] = torch.cat([head, 1.1 * head[100:161]])
    save_file(tensors, folder / "model.safetensors")
    update_config(folder, vocab_size=VOCABULARY + 61)
    return folder


@pytest.mark.parametrize("padded", ["model", "draft"])
def test_a_draft_may_have_another_number_of_rows(padded, folder, tmp_path):
    def sampled(llm):
        results = generate(llm, PROMPTS, temperature=0, max_tokens=40, ignore_eos=True)
        return [token for each in results for token in each.outputs[0].token_ids]

    models = dict.fromkeys(["model", "draft"], folder / "float")
    models[padded] = with_more_rows(folder / "float", tmp_path / "padded")
    with engine(models["model"], dtype="float32") as llm:
        expected = sampled(llm)
    assert (max(expected) >= VOCABULARY) == (padded == "model")
    options = {"speculative_config": draft(models["draft"]), "disable_log_stats": False}
    with engine(models["model"], dtype="float32", **options) as llm:
        assert sampled(llm) == expected
        assert drafted_and_accepted(llm)[1] > 20


def test_an_adapter_of_the_head_covers_every_draft(tmp_path):
    targets = "q_proj", "lm_head", "embed_tokens"
    save_adapter(tmp_path / "adapter", save_tiny(tmp_path, "llama"), targets)
    adapter = LoRARequest("adapter", 1, str(tmp_path / "adapter"))
    options = OPTIONS | {"enable_lora_embedding_modules": True, "dtype": "float32"}

    def sampled(**speculation):
        with engine(tmp_path, **options, **speculation, max_num_seqs=16) as llm:
            prompts = [{"prompt_token_ids": prompt} for prompt in PROMPTS * 2]
            params = SamplingParams(seed=0, max_tokens=30, ignore_eos=True)
            results = llm.generate(prompts, params, lora_request=[adapter] * 5 + [None] * 5)
            return [each.outputs[0].token_ids for each in results], drafted_and_accepted(llm)[1]

    (expected, _), (actual, accepted) = sampled(), sampled(speculative_config=draft(tmp_path))
    assert actual == expected
    assert expected[:5] != expected[5:]
    assert accepted > 100


def test_in_float_the_tokens_have_the_models_distribution(folder, tmp_path):
    """The draft is another random model, and the third token is the one after two drafts."""
    oracle, prompt, count = save_tiny(tmp_path / "model", "llama"), PROMPTS[1], 1500
    save_tiny(tmp_path / "draft", "llama", num_hidden_layers=1)
    options = {"speculative_config": draft(tmp_path / "draft"), "disable_log_stats": False}
    with engine(tmp_path / "model", dtype="float32", max_num_seqs=16, **options) as llm:
        (result,) = generate(llm, [prompt], n=count, seed=0, top_k=2, max_tokens=4, ignore_eos=True)
        assert drafted_and_accepted(llm)[0] > count
    chances = {(): 1.0}
    for _ in range(4):
        for tokens in list(chances):
            top, chance = (
                oracle_logprobs(oracle, [*prompt, *tokens, 0])[-1].topk(2),
                chances.pop(tokens),
            )
            for token, share in zip(top.indices.tolist(), top.values.softmax(0), strict=True):
                chances[*tokens, token] = chance * share.item()
    seen = Counter(tuple(each.token_ids) for each in result.outputs)
    assert seen.keys() <= chances.keys()
    chi_squared = sum((seen[key] - count * p) ** 2 / (count * p) for key, p in chances.items())
    assert chi_squared < 37.7  # With 15 degrees of freedom, one in a thousand is above it.


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Gemma2", "Mistral", "Qwen3-MoE", "GPT-OSS", "Hunyuan"])
def test_windows_experts_and_shared_caches_roll_back(family, tmp_path):
    FAMILIES[family].save(tmp_path)
    model = quantize(tmp_path, tmp_path / "int8")
    options = {"max_model_len": 128, "disable_log_stats": False}
    options["kv_cache_dtype"] = "int8_per_token_head"
    with engine(model, **options) as llm:
        expected = answers(llm)
    with engine(model, **options, speculative_config=draft(model)) as llm:
        assert answers(llm) == expected
        assert drafted_and_accepted(llm)[1] > 100


@pytest.mark.slow
def test_on_two_tensor_parallel_ranks(tmp_path):
    save_tiny(tmp_path, "llama")
    model = quantize(tmp_path, tmp_path / "int8", ranks=2)
    options = {"max_model_len": 128, "tensor_parallel_size": 2}
    with engine(model, **options) as llm:
        expected = answers(llm)
    for speculation in (ngram(), draft(model)):
        with engine(
            model, **options, speculative_config=speculation, disable_log_stats=False
        ) as llm:
            assert answers(llm) == expected
            assert drafted_and_accepted(llm)[1] > 100


def config_of(model, speculation, **options):
    arguments = EngineArgs(str(model), speculative_config=speculation, **options)
    return arguments.create_engine_config()


@pytest.mark.parametrize(
    ("speculation", "options", "message"),
    [
        ({"method": "medusa"}, {}, "the speculative method medusa. Use one of ngram, suffix"),
        ({"rejection_sample_method": "fly"}, {}, "rejection_sample_method in --speculative-config"),
        ({}, {"additional_config": {"speculation": False}}, "Leave out one of them"),
        ({}, {"pipeline_parallel_size": 2}, "speculation across pipeline stages"),
        (
            {},
            {"return_sampling_mask": True, "logprobs_mode": "processed_logprobs"},
            "sampling.mask",
        ),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(folder, speculation, options, message):
    with pytest.raises(ValueError, match=message):
        config_of(folder / "8", ngram() | speculation, **options)


@pytest.mark.parametrize(
    "flags",
    [
        {"speculative_config": {"method": "ngram", "num-speculative-tokens": 15}},
        {"spec_method": "ngram", "spec_tokens": 15},
    ],
)
def test_with_lora_a_servers_steps_are_no_longer(flags, folder):
    def steps(**options):
        arguments = EngineArgs(str(folder / "8"), max_num_batched_tokens=64, **flags, **options)
        return arguments.create_engine_config(UsageContext.OPENAI_API_SERVER).scheduler_config

    plain, with_lora = steps(), steps(enable_lora=True)
    assert with_lora.max_num_scheduled_tokens == plain.max_num_scheduled_tokens == 64
    assert with_lora.max_num_seqs == plain.max_num_seqs


def test_a_draft_model_is_refused_if_either_model_is_recurrent(folder, tmp_path):
    FAMILIES["RecurrentGemma"].save(tmp_path)
    with pytest.raises(ValueError, match=r"beside a model with recurrent state\. Use the method"):
        config_of(tmp_path, draft(folder / "8"))
    with pytest.raises(ValueError, match="cannot be a draft, because it has a recurrent state"):
        config_of(folder / "8", draft(tmp_path))


def test_a_draft_with_another_vocabulary_is_refused(folder, tmp_path):
    save_tiny(tmp_path, "llama")
    tokenizer = json.loads((tmp_path / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {token: 261 - index for token, index in vocabulary.items() if index > 2}
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(ValueError, match="has another vocabulary"):
        config_of(folder / "8", draft(tmp_path))


def test_a_gguf_draft_is_judged_by_its_own_tokenizer():
    assert config_of(fixture("llama"), draft(fixture("llama"))).speculative_config
    with pytest.raises(ValueError, match="has another vocabulary"):
        config_of(fixture("llama"), draft(fixture("mistral")))


def test_requests_outlast_the_drafts_context_and_beams_take_a_list_of_tokens(folder):
    short = draft(folder / "8") | {"max_model_len": 32}
    with engine(folder / "8", disable_log_stats=False, speculative_config=short) as llm:
        results = generate(llm, PROMPTS, seed=0, max_tokens=60, ignore_eos=True)
        assert {len(each.outputs[0].token_ids) for each in results} == {60}
        drafted, accepted = drafted_and_accepted(llm)
        assert drafted == accepted > 0
        params = BeamSearchParams(2, 6, allowed_token_ids=FEW)
        (beams,) = llm.beam_search([{"prompt_token_ids": FEW * 3}], params)
        assert set(beams.sequences[0].tokens) <= set(FEW)


def test_a_draft_whose_positions_have_three_axes(tmp_path):
    save_qwen2_vl(tmp_path)
    options = {"language_model_only": True, "disable_log_stats": False}
    with engine(tmp_path, **options, speculative_config=draft(tmp_path)) as llm:
        generate(llm, PROMPTS, seed=0, max_tokens=30, ignore_eos=True)
        drafted, accepted = drafted_and_accepted(llm)
        assert drafted == accepted > 0
