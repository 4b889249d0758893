"""LoRA, against transformers with each adapter merged into the weights."""

import itertools
import shutil

import pytest
from vllm import SamplingParams
from vllm.lora.request import LoRARequest

from support.adapters import save_adapter
from support.engines import (
    as_tensor,
    assert_no_worse_than_plain_int8,
    counted_ops,
    engine,
    largest_error,
    quantize,
    random_prompts,
)
from support.families import FAMILIES
from support.images import save_mllama
from support.int8_formats import dequantized
from support.plain import FirstChatGlm

ADAPTER_IDS = itertools.count(1)
LORA = {
    "enable_lora": True,
    "max_loras": 2,
    "additional_config": {"mlp_chunk_tokens": 7},
}
FLOAT_LORA = LORA | {"dtype": "float32", "enable_lora_embedding_modules": True}


def served_together(llm, folder, ending=()):
    """For no adapter and for each of two, what `run_scored` gives; all in one batch."""
    adapters = [
        None,
        *(LoRARequest(name, i + 1, str(folder / name)) for i, name in enumerate("ab")),
    ]
    scoring = {"logprobs": -1, "detokenize": False, "ignore_eos": True}
    prompts = [
        {"prompt_token_ids": [*each, *ending]} for each in random_prompts([3, 40]) for _ in adapters
    ]
    params = SamplingParams(max_tokens=12, temperature=0, **scoring)
    results = llm.generate(prompts, params, lora_request=adapters * 2, use_tqdm=False)
    # Alone too, at a batch size for which a graph without adapters has been recorded.
    results += [
        llm.generate(prompts[0], params, lora_request=a, use_tqdm=False)[0] for a in adapters
    ]
    scored = [
        (
            [*each.prompt_token_ids, *each.outputs[0].token_ids],
            as_tensor(each.outputs[0].logprobs),
        )
        for each in results
    ]
    return [scored[index::3] for index in range(3)]


def with_adapters(
    family, folder, second=("q_proj", "v_proj", "embed_tokens", "lm_head"), **options
):
    base = FAMILIES[family].save(folder, tie_word_embeddings=False, **options)
    return (
        base,
        save_adapter(folder / "a", base, FIRST[family]),
        save_adapter(folder / "b", base, second),
    )


LINEARS = "q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"
FIRST = {
    "Llama": LINEARS,
    "Qwen3": LINEARS,
    "Gemma": LINEARS,
    "GPT-NeoX": ("query_key_value", "dense", "dense_4h_to_h"),
    "Phi-3": ("qkv_proj", "gate_up_proj", "down_proj"),
}


@pytest.mark.parametrize("family", FIRST)
def test_float32(family, tmp_path, plugin_log):
    second = {"second": ("dense_h_to_4h",)} if family == "GPT-NeoX" else {}
    oracles = with_adapters(family, tmp_path, **second)
    with engine(tmp_path, **FLOAT_LORA) as llm:
        for scored, oracle in zip(served_together(llm, tmp_path), oracles, strict=True):
            assert largest_error(scored, oracle) < 2e-3
            assert oracle is oracles[0] or largest_error(scored, oracles[0]) > 0.5
    assert "runs on the fused decoder" in plugin_log.text


QUERY_AND_VALUE = "q_proj", "v_proj"
SHARED_EXPERT = "shared_mlp.up_proj", "shared_mlp.down_proj"
BUILT_BY_THE_PLUGIN = {
    "Hunyuan": (("q_proj", "k_proj", "o_proj"), (*SHARED_EXPERT, "gate.wg")),
    "Qwen3-MoE": (LINEARS, (*QUERY_AND_VALUE, "lm_head")),
    "GPT-OSS": (QUERY_AND_VALUE, ("k_proj", "o_proj", "embed_tokens")),
    "RecurrentGemma": (LINEARS, ("linear_y", "linear_out")),
    "OpenELM": (("qkv_proj", "out_proj"), ("proj_1", "proj_2")),
    "ChatGLM-6B": (("query_key_value",), ("dense", "dense_h_to_4h")),
}


@pytest.mark.parametrize("family", BUILT_BY_THE_PLUGIN)
def test_a_family_that_the_plugin_builds(family, tmp_path):
    first_glm = family == "ChatGLM-6B"
    base = (FirstChatGlm if first_glm else FAMILIES[family]).save(tmp_path)
    targets = zip("ab", BUILT_BY_THE_PLUGIN[family], strict=True)
    oracles = base, *(save_adapter(tmp_path / name, base, each) for name, each in targets)
    # The flag takes the checkpoint's names, which for this family are not those of the modules.
    named = {"lora_target_modules": [*itertools.chain(*BUILT_BY_THE_PLUGIN[family])]}
    with engine(tmp_path, **FLOAT_LORA, **named if first_glm else {}) as llm:
        served = served_together(llm, tmp_path, ending=(2, 0) if first_glm else ())
    for scored, oracle in zip(served, oracles, strict=True):
        assert largest_error(scored, oracle) < 2e-3
        assert oracle is base or largest_error(scored, base) > 0.1


BESIDE_OUR_LAYERS = {
    "Mixtral": (QUERY_AND_VALUE, ("k_proj", "o_proj")),
    "Qwen3.5": (("in_proj_qkv", "in_proj_z", "out_proj"), (*QUERY_AND_VALUE, "in_proj_b")),
    "DeepSeek-V2/V3": (("q_b_proj", "o_proj"), ("q_a_proj", "shared_experts.down_proj")),
}


@pytest.mark.parametrize("family", BESIDE_OUR_LAYERS)
def test_beside_experts_and_other_mixers(family, tmp_path):
    base = FAMILIES[family].save(tmp_path)
    targets = zip("ab", BESIDE_OUR_LAYERS[family], strict=True)
    oracles = base, *(save_adapter(tmp_path / name, base, each) for name, each in targets)
    with engine(tmp_path, **LORA, dtype="float32") as llm:
        served = served_together(llm, tmp_path)
    for scored, oracle in zip(served, oracles, strict=True):
        assert largest_error(scored, oracle) < 2e-3
        assert oracle is base or largest_error(scored, base) > 0.1


def test_an_adapter_of_routed_experts_is_refused_by_name(tmp_path):
    base = FAMILIES["Hunyuan"].save(tmp_path)
    save_adapter(tmp_path / "a", base, ("down_proj",))
    with engine(tmp_path, **LORA) as llm:
        (failed,) = ask(llm, [LoRARequest("a", 1, str(tmp_path / "a"))])
    assert ".experts.0.down_proj" in failed.outputs[0].stop_reason


def test_mllamas_text_layers(tmp_path):
    base, _ = save_mllama(tmp_path)
    text = tuple(f"language_model.layers.{index}.self_attn.q_proj" for index in (0, 2, 4))
    targets = {"a": text, "b": ("language_model.layers.2.mlp.down_proj",)}
    oracles = base, *(save_adapter(tmp_path / name, base, each) for name, each in targets.items())
    save_adapter(tmp_path / "c", base, ("cross_attn.q_proj",))
    with engine(tmp_path, **FLOAT_LORA) as llm:
        for scored, oracle in zip(served_together(llm, tmp_path), oracles, strict=True):
            assert largest_error(scored, oracle) < 2e-3
        (failed,) = ask(llm, [LoRARequest("c", 3, str(tmp_path / "c"))])
    assert "cross_attn.q_proj, and routed experts, cross-attention" in failed.outputs[0].stop_reason
    with (
        pytest.raises(ValueError, match="head and embedding cannot be in"),
        engine(tmp_path, **LORA, lora_target_modules=["lm_head"]),
    ):
        pass


@pytest.fixture(scope="module")
def holding_one_adapter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    base = FAMILIES["Llama"].save(folder)
    with engine(folder, enable_lora=True, max_loras=1, dtype="float32") as llm:
        yield llm, base


def ask(llm, adapters):
    """Sends one 70-token prompt to each adapter."""
    prompts = [{"prompt_token_ids": random_prompts([70])[0]}] * len(adapters)
    params = SamplingParams(max_tokens=2, logprobs=-1, detokenize=False, ignore_eos=True)
    return llm.generate(prompts, params, lora_request=adapters, use_tqdm=False)


def error_of(result, oracle):
    (output,) = result.outputs
    tokens = [*result.prompt_token_ids, *output.token_ids]
    return largest_error([(tokens, as_tensor(output.logprobs))], oracle)


@pytest.mark.parametrize("how", ["new id", "same id", "in place", "by request", "evicted"])
def test_an_overwritten_adapter_shares_no_prefix_with_the_old(holding_one_adapter, tmp_path, how):
    llm, base = holding_one_adapter
    core, path = llm.llm_engine, str(tmp_path)
    adapter = LoRARequest("a", next(ADAPTER_IDS), path)
    in_place = LoRARequest("a", adapter.lora_int_id, path, load_inplace=True)
    old = save_adapter(tmp_path, base, LINEARS)
    assert error_of(ask(llm, [adapter])[0], old) < 2e-3

    new = save_adapter(tmp_path, base, LINEARS)
    (still_loaded,) = ask(llm, [adapter])
    assert still_loaded.num_cached_tokens == 64
    assert error_of(still_loaded, old) < 2e-3
    match how:
        case "new id":  # as the server's routes do
            adapter = LoRARequest("a", next(ADAPTER_IDS), path)
            core.add_lora(adapter)
        case "same id":
            core.remove_lora(adapter.lora_int_id)
        case "in place":
            core.add_lora(in_place)
        case "evicted":
            core.add_lora(LoRARequest("b", next(ADAPTER_IDS), path))

    (first,) = ask(llm, [in_place if how == "by request" else adapter])
    (second,) = ask(llm, [adapter])
    assert (first.num_cached_tokens, second.num_cached_tokens) == (0, 64)
    assert max(error_of(first, new), error_of(second, new)) < 2e-3


@pytest.mark.parametrize("fault", ["missing", "cut short", "another model's", "deleted later"])
def test_an_adapter_that_cannot_load_fails_its_request_alone(holding_one_adapter, tmp_path, fault):
    llm, base = holding_one_adapter
    good, bad = (LoRARequest(name, next(ADAPTER_IDS), str(tmp_path / name)) for name in "ab")
    oracle = save_adapter(tmp_path / "a", base, LINEARS)
    match fault:
        case "cut short":
            save_adapter(tmp_path / "b", base, LINEARS)
            (tmp_path / "b/adapter_model.safetensors").write_bytes(b"short")
        case "another model's":
            wider = FAMILIES["Llama"].save(tmp_path / "wider", hidden_size=256)
            save_adapter(tmp_path / "b", wider, LINEARS)
        case "deleted later":
            save_adapter(tmp_path / "b", base, LINEARS)
            ask(llm, [bad])
            shutil.rmtree(tmp_path / "b")

    answered, *failed = ask(llm, [good, bad, bad])
    assert error_of(answered, oracle) < 2e-3
    for (output,) in (each.outputs for each in failed):
        assert output.finish_reason == "error"
        assert "The LoRA adapter 'b' cannot be loaded" in output.stop_reason


@pytest.mark.parametrize("change", ["deleted", "overwritten", "overwritten and used"])
def test_an_evicted_adapter_that_changes_fails_its_waiting_requests(
    holding_one_adapter, tmp_path, change
):
    llm, base = holding_one_adapter
    changing, other = (LoRARequest(name, next(ADAPTER_IDS), str(tmp_path / name)) for name in "ab")
    _, oracle = (save_adapter(tmp_path / name, base, LINEARS) for name in "ab")
    prompt = {"prompt_token_ids": random_prompts([70])[0]}
    params = SamplingParams(max_tokens=2, logprobs=-1, detokenize=False, ignore_eos=True)
    llm.enqueue([prompt] * 2, params, lora_request=[changing, other])
    if change == "deleted":
        shutil.rmtree(tmp_path / "a")
    else:
        new = save_adapter(tmp_path / "a", base, LINEARS)
    if change == "overwritten and used":
        llm.enqueue([prompt], params, lora_request=changing)

    failed, answered, *later = llm.wait_for_completion()
    assert "adapter 'a' changed during this request" in failed.outputs[0].stop_reason
    assert error_of(answered, oracle) < 2e-3
    assert all(error_of(each, new) < 2e-3 for each in later)


def test_a_step_evicts_none_of_its_own_adapters(tmp_path):
    base = FAMILIES["Llama"].save(tmp_path)
    with engine(tmp_path, dtype="float32", enable_lora=True, max_loras=2, max_cpu_loras=2) as llm:
        for turn in range(8):  # A step's adapters are a set, whose order depends on their names.
            folders = [tmp_path / f"{name}{turn}" for name in "abc"]
            for folder in folders:
                save_adapter(folder, base, LINEARS)
            evicted, oldest, newest = (
                LoRARequest(folder.name, next(ADAPTER_IDS), str(folder)) for folder in folders
            )
            prompt = {"prompt_token_ids": random_prompts([7])[0]}
            params = SamplingParams(max_tokens=2, logprobs=-1, detokenize=False, ignore_eos=True)
            llm.enqueue([prompt] * 2, params, lora_request=[evicted, oldest])
            llm.llm_engine.add_lora(newest)
            assert llm.llm_engine.list_loras() == {oldest.lora_int_id, newest.lora_int_id}
            shutil.rmtree(folders[1])
            results = llm.wait_for_completion()
            assert [each.outputs[0].finish_reason for each in results] == ["length"] * 2


def test_on_an_int8_base(tmp_path, backend):
    oracles = with_adapters("Llama", tmp_path, second=("q_proj", "v_proj"))
    with engine(quantize(tmp_path, tmp_path / "int8", calibration_tokens=2048), **LORA) as llm:
        with counted_ops(backend) as counts:
            served = served_together(llm, tmp_path)
        for scored, oracle in zip(served, oracles, strict=True):
            assert_no_worse_than_plain_int8(scored, oracle)
    assert counts["rms_norm_quant"]  # steps without an adapter are still fused


def test_on_a_4_bit_base(tmp_path):
    """The oracles have the adapters merged into the weights that the checkpoint holds."""
    FAMILIES["Llama"].save(tmp_path)
    model = quantize(tmp_path, tmp_path / "w4", bits=4, calibration_tokens=2048)
    base = dequantized(model)
    first = save_adapter(tmp_path / "a", base, LINEARS)
    oracles = base, first, save_adapter(tmp_path / "b", base, ("q_proj", "v_proj"))
    with engine(model, **LORA) as llm:
        served = served_together(llm, tmp_path)
    for scored, oracle in zip(served, oracles, strict=True):
        assert_no_worse_than_plain_int8(scored, oracle)


@pytest.mark.slow
@pytest.mark.parametrize("split", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_on_two_workers(split, tmp_path):
    oracles = with_adapters("Qwen3", tmp_path)
    with engine(tmp_path, **FLOAT_LORA, **{split: 2}) as llm:
        for scored, oracle in zip(served_together(llm, tmp_path), oracles, strict=True):
            assert largest_error(scored, oracle) < 2e-3
        missing = LoRARequest("c", 3, str(tmp_path / "c"))
        failed, answered = ask(llm, [missing, None])
        assert failed.outputs[0].finish_reason == "error"
        assert error_of(answered, oracles[0]) < 2e-3
