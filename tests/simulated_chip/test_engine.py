"""The whole engine, on a chip with its own memory."""

import gc
import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path
from textwrap import dedent

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from vllm import SamplingParams
from vllm.config import ParallelConfig
from vllm.utils.system_utils import get_mp_context

from simulated_chip import backend as chip_backend
from simulated_chip import bare_backend, core, memory
from support.checkpoints import SMOLLM, save_tiny
from support.engines import (
    assert_identical,
    engine,
    generate,
    largest_error,
    quantize,
    random_prompts,
    run_scored,
    scores,
    token_kl,
)
from support.families import FAMILIES
from support.gguf_models import ORIGINALS, fixture, with_rounded_inputs
from support.hunyuan import save_hunyuan
from support.images import save_qwen3_5
from support.speculation import FEW, drafted_and_accepted
from vllm_backend_errors import RefusalError
from vllm_backend_ops.registry import select_backend
from vllm_backend_plugin import cli
from vllm_backend_plugin.startup.devices import require_devices

slow = pytest.mark.slow
PROMPTS = random_prompts((1, 7, 37))
STEPS = {"max_num_batched_tokens": 24, "max_model_len": 128}


def traffic_of_a_decode_step(llm):
    def traffic(tokens):
        core.traffic.clear()
        generate(llm, [[5, 6], [7]], max_tokens=tokens, ignore_eos=True)
        return Counter(core.traffic)

    traffic(3)  # It records the graph.
    return {kind: count / 4 for kind, count in (traffic(7) - traffic(3)).items()}


def tensors_on_the_host(worker):
    model = worker.get_model()
    held = [*model.parameters()]
    for layer in worker.vllm_config.compilation_config.static_forward_context.values():
        cache = getattr(layer, "kv_cache", ())
        held += [cache] if isinstance(cache, torch.Tensor) else cache
    return [each.shape for each in held if each.is_cpu]


@pytest.mark.parametrize(
    "family",
    ["Qwen3.5", *(pytest.param(x, marks=slow) for x in FAMILIES if x != "Qwen3.5")],
)
def test_a_family_stays_on_the_chip(family, tmp_path):
    oracle = FAMILIES[family].save(tmp_path)
    with engine(tmp_path, dtype="float32", **STEPS) as llm:
        assert largest_error(run_scored(llm, PROMPTS[:2], new_tokens=2), oracle) < 2e-3
        assert traffic_of_a_decode_step(llm) == dict.fromkeys(
            ["uploads", "replays", "downloads", "waits"], 1
        )
        assert llm.collective_rpc(tensors_on_the_host) == [[]]


@slow
def test_an_image_models_step_also_takes_its_tokens_to_be_embedded(tmp_path):
    save_qwen3_5(tmp_path)
    with engine(tmp_path, max_model_len=128) as llm:
        traffic = traffic_of_a_decode_step(llm)
        assert llm.collective_rpc(tensors_on_the_host) == [[]]
    assert traffic == {"uploads": 2, "replays": 1, "downloads": 1, "waits": 1}


def test_without_graphs_a_step_crosses_no_more_often(tmp_path):
    save_tiny(tmp_path, "llama")
    with engine(tmp_path, enforce_eager=True, **STEPS) as llm:
        assert traffic_of_a_decode_step(llm) == {"uploads": 1, "downloads": 1, "waits": 1}


def test_a_prefill_draws_the_same_tokens_on_the_chip_and_sends_back_only_those(tmp_path):
    save_tiny(tmp_path, "llama")
    options = {"max_tokens": 3, "top_k": 9, "seed": 1, "ignore_eos": True}
    with engine(tmp_path, enable_prefix_caching=False, **STEPS) as llm:
        plain, scored = (
            [x.outputs[0].token_ids for x in generate(llm, PROMPTS, logprobs=count, **options)]
            for count in (None, 1)
        )
        core.traffic.clear()
        generate(llm, PROMPTS[1:2], **options | {"max_tokens": 1})
    assert plain == scored
    assert core.traffic == {"uploads": 1, "downloads": 1, "waits": 1}


def test_graphs_leave_the_steps_their_memory(tmp_path, monkeypatch):
    save_tiny(tmp_path, "llama")

    def tokens(llm):
        params = [SamplingParams(temperature=0, max_tokens=2 + n) for n in range(8)]
        results = llm.generate([{"prompt_token_ids": [5]}] * 8, params, use_tqdm=False)
        return [x.outputs[0].token_ids for x in results]

    with engine(tmp_path, **STEPS) as llm:
        free = memory.free_bytes()
        expected, graph_bytes = tokens(llm), free - memory.free_bytes()
        runner = llm.collective_rpc(lambda worker: type(worker.model_runner))[0]
    warm_up = runner.warm_up

    def with_little_room(self):
        gc.collect()
        memory.TOTAL_BYTES += graph_bytes * 3 // 4 - memory.free_bytes()
        warm_up(self)

    monkeypatch.setattr(memory, "TOTAL_BYTES", memory.TOTAL_BYTES)
    monkeypatch.setattr(runner, "warm_up", with_little_room)
    with engine(tmp_path, **STEPS) as llm:
        assert tokens(llm) == expected


def test_workers_are_spawned_since_a_fork_could_not_use_the_chip(monkeypatch):
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "fork")
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: False)
    require_devices(ParallelConfig())
    assert get_mp_context().get_start_method() == "spawn"


@slow
def test_vllms_shims_for_a_cpu_leave_a_kernel_its_barriers():
    script = """
        import torch, triton.language as tl
        before = tl.debug_barrier, torch.accelerator.synchronize
        from vllm_backend_plugin.engine.worker import DEVICE_PATCHES
        assert tl.debug_barrier is not before[0]
        DEVICE_PATCHES.apply()
        assert (tl.debug_barrier, torch.accelerator.synchronize) == before
    """
    as_on_a_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}  # vLLM then takes Triton to work.
    subprocess.run([sys.executable, "-c", dedent(script)], check=True, env=as_on_a_gpu)


@pytest.mark.parametrize(
    ("family", "bits"),
    [("Llama", 4), *(pytest.param(x, 8, marks=slow) for x in ("Llama", "Hunyuan", "Qwen3-Next"))],
)
def test_quantized_answers_depend_on_no_batch_and_no_draft(family, bits, tmp_path):
    FAMILIES[family].save(tmp_path)
    model = quantize(tmp_path, tmp_path / "quantized", bits=bits, calibration_tokens=512)
    requests = [{"prompt_token_ids": FEW[:2] * 4}] * 2
    changes = {"logit_bias": dict.fromkeys(FEW[:2], 30)}, {"top_k": 3}
    params = [SamplingParams(seed=1, max_tokens=12, ignore_eos=True, **each) for each in changes]

    def tokens(llm):
        return [x.outputs[0].token_ids for x in llm.generate(requests, params, use_tqdm=False)]

    with engine(model, enable_prefix_caching=False, **STEPS) as llm:
        alone = [run_scored(llm, [each], new_tokens=2)[0] for each in PROMPTS]
        assert_identical(run_scored(llm, PROMPTS[::-1], new_tokens=2)[::-1], alone)
        plain = tokens(llm)
    with engine(model, speculation=True, disable_log_stats=False, **STEPS) as llm:
        # Timings would decide that drafts do not pay, since this chip takes tokens one by one.
        llm.collective_rpc(lambda worker: worker.model_runner._planner._costs._seconds.fill(1))
        assert tokens(llm) == plain
        drafted, accepted = drafted_and_accepted(llm)
    assert drafted > accepted > 0


def test_a_gguf_file_from_the_first_start_and_from_the_cache():
    first, second = (scores(fixture("llama"), PROMPTS[:2], dtype="float32") for _ in range(2))
    assert token_kl(first, with_rounded_inputs(ORIGINALS["llama"].model())).max() < 0.004
    assert_identical(second, first)


@slow
def test_a_float_model_is_converted_as_it_starts(tmp_path):
    oracle = save_tiny(tmp_path, "llama")
    with engine(tmp_path, quantization="smoothquant", **STEPS) as llm:
        assert token_kl(run_scored(llm, PROMPTS), oracle).max() < 0.05
        assert llm.collective_rpc(tensors_on_the_host) == [[]]


@slow
@pytest.mark.parametrize("family", ["Llama", "Qwen3.5"])
def test_prefixes_are_reused_from_memory_and_from_the_disk(family, tmp_path):
    FAMILIES[family].save(model := tmp_path / "model")
    (prompt,), options = random_prompts([140]), {"max_tokens": 2, "logprobs": 2, "temperature": 0}
    settings, results = {"prefix_cache_dir": str(tmp_path / "prefixes")}, []
    for starts in 2, 1:
        with engine(model, additional_config=settings, max_model_len=256) as llm:
            results += [generate(llm, [prompt], **options)[0] for _ in range(starts)]
            llm.llm_engine.step()  # It takes the order to write.
    assert [each.num_cached_tokens >= 128 for each in results] == [False, True, True]
    assert all(each.outputs[0].logprobs == results[0].outputs[0].logprobs for each in results)


@slow
def test_hunyuans_shared_keys_cross_two_stages(tmp_path, monkeypatch):
    oracle = save_hunyuan(tmp_path)
    layers = json.loads((tmp_path / "config.json").read_text())["num_hidden_layers"]
    monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", f"1,{layers - 1}")  # It cuts the first pair.
    scored = scores(tmp_path, PROMPTS, dtype="float32", pipeline_parallel_size=2, **STEPS)
    assert largest_error(scored, oracle) < 2e-3


@slow
@pytest.mark.parametrize("name", ["sim", "sim-bare"])
def test_two_ranks_with_collectives_and_through_the_host(name, tmp_path, monkeypatch):
    oracle = save_tiny(tmp_path, "llama")
    monkeypatch.setenv("VBP_BACKEND", name)
    with engine(tmp_path, dtype="float32", tensor_parallel_size=2, **STEPS) as llm:
        assert largest_error(run_scored(llm, PROMPTS), oracle) < 2e-3


def test_what_does_not_fit_is_refused_before_it_loads(tmp_path, monkeypatch, capsys):
    weights = 4 * save_tiny(tmp_path, "llama").num_parameters()
    with pytest.raises(RefusalError, match=r"3 workers need a device each.* has 2"):
        scores(tmp_path, pipeline_parallel_size=3)
    assert cli.run(["doctor", "--json", str(tmp_path), "--dtype", "float32"]) == 0
    printed = capsys.readouterr().out
    report = json.loads(printed[printed.index("{\n") :])
    assert report["backend"]["memory_bytes"] == memory.TOTAL_BYTES
    assert report["model"]["weight_bytes"] == weights

    monkeypatch.setattr(memory, "TOTAL_BYTES", memory.TOTAL_BYTES - memory.free_bytes() + (1 << 27))
    core.traffic.clear()
    with pytest.raises(
        RefusalError, match=r"needs 0\.\d+ GiB of device memory.* 0\.1\d* GiB is free"
    ):
        scores(tmp_path)
    assert not core.traffic


def test_the_default_cache_takes_most_of_what_is_free(tmp_path, monkeypatch):
    save_tiny(tmp_path, "llama")
    monkeypatch.setattr(memory, "TOTAL_BYTES", memory.TOTAL_BYTES - memory.free_bytes() + (1 << 29))
    # A GPU's allocator keeps freed memory until it is told to return it.
    kept = [torch.empty(3 << 26, dtype=torch.uint8, device="sim")]
    monkeypatch.setattr(torch.sim, "empty_cache", kept.clear, raising=False)
    with engine(tmp_path, kv_cache_memory_bytes=None, **STEPS):
        assert not kept
        assert 1 << 26 < memory.free_bytes() < 1 << 28


@pytest.fixture
def bare(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("VBP_BACKEND", "sim-bare")
        yield select_backend()
    select_backend()


@slow
def test_a_backend_that_only_names_its_device_serves_a_real_model(bare):
    assert not bare.kernels
    assert len(Path(bare_backend.__file__).read_text().splitlines()) < 40
    prompt = AutoTokenizer.from_pretrained(SMOLLM).encode("The capital of France is")
    scored = scores(SMOLLM, [prompt], dtype="float32", max_model_len=64)
    oracle = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    assert largest_error(scored, oracle) < 2e-3


@slow
def test_the_engines_conformance_reports_what_passes_and_what_falls_back(tmp_path):
    command = [Path(sys.executable).with_name("vllm-backend"), "conformance", "--engine"]
    options = ["--backend", "sim-bare", "--json", report := tmp_path / "report.json"]
    subprocess.run([*command, *options], check=True, env=os.environ)
    models = json.loads(report.read_text())["models"]
    assert {each["status"] for each in models} == {"pass"}
    assert "int8_linear" in next(x for x in models if x["kind"] == "dense in int8")["fell_back"]


def test_the_engines_conformance_catches_a_wrong_kernel(monkeypatch, capsys):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    arguments = ["conformance", "--engine", "--model", "dense"]
    assert cli.run(arguments) == 0
    right = chip_backend.kernels.kernels()["rms_norm"]

    def rms_norm(x, weight, eps, residual=None):
        return right(x, weight, 0.1, residual)

    rms_norm.__wrapped__ = right
    with monkeypatch.context() as patch:
        patch.setitem(chip_backend.kernels.kernels(), "rms_norm", rms_norm)
        assert cli.run(arguments) == 1
    select_backend()
    assert "differs from transformers" in capsys.readouterr().out
