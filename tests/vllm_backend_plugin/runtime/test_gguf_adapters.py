"""LoRA adapters that llama.cpp's converter wrote, against the PEFT adapters that it was given."""

import json
import shutil

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from vllm import SamplingParams
from vllm.engine.arg_utils import EngineArgs
from vllm.lora.request import LoRARequest
from vllm.plugins import load_general_plugins

from server import launch, serve
from support.adapters import ALPHA, RANK
from support.checkpoints import SMOLLM, save_tokenizer
from support.engines import as_tensor, engine, largest_error, random_prompts, token_kl
from support.gguf_adapters import (
    ADAPTERS,
    adapter_fixture,
    beside_rounded_inputs,
    save_original_adapter,
)
from support.gguf_models import ORIGINALS, TEXTS, fixture, rewritten
from vllm_backend_errors import RefusalError
from vllm_backend_models.gguf.model import open_model
from vllm_backend_plugin.weights.sources.gguf.adapters import write_as_peft

LORA = {"enable_lora": True, "dtype": "float32", "max_model_len": 256}
PROMPTS = random_prompts((5, 70))
F32 = gguf.GGMLQuantizationType.F32
slow = pytest.mark.slow


def config_of(name):
    load_general_plugins()
    return EngineArgs(str(fixture(name))).create_model_config().hf_text_config


def saved_base(name, folder):
    (base := ORIGINALS[name].model()).save_pretrained(folder)
    save_tokenizer(folder)
    return base


def results(llm, adapter, prompts=PROMPTS):
    params = SamplingParams(max_tokens=8, temperature=0, logprobs=-1, ignore_eos=True)
    params.detokenize = False
    requests = [{"prompt_token_ids": each} for each in prompts]
    return llm.generate(requests, params, lora_request=adapter, use_tqdm=False)


def scored(llm, path, prompts=PROMPTS, **options):
    return [
        ([*each.prompt_token_ids, *each.outputs[0].token_ids], as_tensor(each.outputs[0].logprobs))
        for each in results(llm, LoRARequest("a", 1, str(path), **options), prompts)
    ]


@pytest.mark.parametrize("name", sorted(ADAPTERS.keys() & ORIGINALS.keys()))
def test_the_converters_changes_are_undone(name, tmp_path):
    save_original_adapter(tmp_path / "original", ORIGINALS[name].model(), name)
    write_as_peft(open_model(adapter_fixture(name)), config_of(name), tmp_path)
    expected = load_file(tmp_path / "original/adapter_model.safetensors")
    actual = load_file(tmp_path / "adapter_model.safetensors")
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    assert (actual.keys(), config["r"], config["lora_alpha"]) == (expected.keys(), RANK, RANK)
    for key, values in expected.items():
        assert torch.equal(actual[key], values * (ALPHA / RANK if "_B" in key else 1)), key


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {}),
        pytest.param("qwen2", {"enable_lora_embedding_modules": True}, marks=slow),
        pytest.param("llama", {"tensor_parallel_size": 2}, marks=slow),
        pytest.param("llama", {"pipeline_parallel_size": 2}, marks=slow),
    ],
)
def test_on_a_safetensors_base(name, options, tmp_path):
    base = saved_base(name, tmp_path)
    merged = save_original_adapter(tmp_path / "original", base, name)
    with engine(tmp_path, **LORA, **options) as llm:
        served = scored(llm, adapter_fixture(name))
    assert largest_error(served, merged) < 2e-3
    assert largest_error(served, base) > 0.1


@pytest.mark.parametrize(
    "name",
    ["qwen3.5", *(pytest.param(x, marks=slow) for x in ("llama", "gemma3", "granite4", "hunyuan"))],
)
def test_on_a_quantized_gguf_base(name, tmp_path):
    base = ORIGINALS[name].model()
    oracle = beside_rounded_inputs(base, save_original_adapter(tmp_path, base, name))
    with engine(fixture(name), **LORA) as llm:
        served = scored(llm, adapter_fixture(name))
    assert token_kl(served, oracle).max() < 0.004
    assert token_kl(served, ORIGINALS[name].model()).max() > 0.04


@slow
def test_on_the_real_weights_of_smollm2(tmp_path):
    base = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    merged = save_original_adapter(tmp_path, base, "smollm2")
    prompts = AutoTokenizer.from_pretrained(SMOLLM)(TEXTS[:2]).input_ids
    with engine(SMOLLM, **LORA) as llm:
        served = scored(llm, adapter_fixture("smollm2"), prompts)
    assert largest_error(served, merged) < 2e-3
    assert largest_error(served, base) > 0.1


def test_an_overwritten_file_is_read_anew_and_a_wrong_one_fails_its_request(tmp_path):
    base = saved_base("llama", tmp_path / "base")
    blob = shutil.copy(adapter_fixture("llama"), tmp_path / "sha256-0")
    with engine(tmp_path / "base", **LORA) as llm:
        assert largest_error(scored(llm, blob), base) > 0.1
        wrong = LoRARequest("b", 2, str(adapter_fixture("qwen2")))
        assert "adapter for another model" in results(llm, wrong)[0].outputs[0].stop_reason
        llm.llm_engine.add_lora(LoRARequest("c", 3, str(adapter_fixture("llama"))))  # It evicts.
        rewritten(adapter_fixture("llama"), blob, {"adapter.lora.alpha": 1e-9})
        assert largest_error(scored(llm, blob), base) < 2e-3


def matrix(*shape, value=0.0):
    return np.full(shape, value, np.float32), F32


QUERIES = "blk.0.attn_q.weight.lora_"


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"general.architecture": "qwen2"}, {}, "another model: its architecture is qwen2"),
        ({}, {f"{QUERIES}a": matrix(4, 64)}, r"another model: its blk.0.attn_q.weight is \[64, 64"),
        (
            {},
            {f"blk.9.attn_q.weight.lora_{x}": matrix(4, 4) for x in "ab"},
            "another model: it changes blk.9.attn_q.weight, which the model lacks",
        ),
        ({"general.architecture": "bert"}, {}, "is an encoder's adapter"),
        ({"adapter.type": None}, {}, "is no LoRA adapter"),
        ({"adapter.lora.alpha": float("nan")}, {}, "sets adapter.lora.alpha to nan"),
        ({}, {"blk.0.attn_norm.weight": matrix(32)}, "changes blk.0.attn_norm.weight, and norms"),
        ({}, {"blk.0.ffn_up_exps.weight.lora_a": matrix(2, 4, 32)}, "routed experts take no"),
        ({}, {f"{QUERIES}b": None}, "lacks its other matrix"),
        ({}, {f"{QUERIES}a": matrix(5, 32)}, "differ in rank"),
        ({}, {f"{QUERIES}a": matrix(4, 32, value=np.inf)}, "is not finite"),
    ],
)
def test_what_is_refused(settings, tensors, message, tmp_path):
    path = rewritten(adapter_fixture("llama"), tmp_path / "a.gguf", settings, tensors)
    with pytest.raises(RefusalError, match=message):
        write_as_peft(open_model(path), ORIGINALS["llama"].config(), tmp_path)


SERVER = [str(fixture("llama")), "--kv-cache-memory-bytes", "16M", "--enable-lora"]


@slow
def test_a_server_loads_one_at_its_start_and_one_later(tmp_path):
    path, updating = str(adapter_fixture("llama")), {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    with serve([*SERVER, "--lora-modules", f"a={path}"], tmp_path / "log", updating) as server:
        with server.open({"lora_name": "b", "lora_path": path}, "/v1/load_lora_adapter"):
            request = {"prompt": TEXTS[0], "temperature": 0, "logprobs": 1}
        first, later, plain = (
            server.complete(model=name, **request)["choices"][0]["logprobs"]
            for name in ("a", "b", SERVER[0])
        )
    assert first == later != plain


@slow
def test_an_adapter_for_another_base_ends_the_start_with_one_message(tmp_path):
    arguments = [*SERVER, "--lora-modules", f"a={adapter_fixture('smollm2')}"]
    with launch(arguments, tmp_path / "log") as server:
        assert server.process.wait(timeout=300) == 1
    log = server.log.read_text()
    assert "smollm2.gguf is an adapter for another model" in log.splitlines()[-1]
    assert (log.count("another model"), "Traceback" in log) == (1, False)


def test_granite_4s_queries_are_refused_since_their_order_is_unknown(tmp_path):
    settings = {"general.architecture": "granitehybrid"}
    adapter = rewritten(adapter_fixture("granite"), tmp_path / "adapter.gguf", settings)
    with pytest.raises(RefusalError, match=r"changes queries or keys.*PEFT folder"):
        write_as_peft(open_model(adapter), config_of("granite4"), tmp_path)
