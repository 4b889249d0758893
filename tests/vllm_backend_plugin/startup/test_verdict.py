"""`doctor`, `serve` and `quantize` agree, and refuse before any long work."""

import json
import re

import pytest
import torch
from safetensors.torch import save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    Gemma3Config,
    Gemma3ForConditionalGeneration,
)

from census.architectures import tiny_config
from support.cgroups import lay_out_cgroups
from support.checkpoints import TINY, random_values, save_tiny, save_tokenizer, update_config
from support.engines import (
    assert_identical,
    engine,
    largest_error,
    random_prompts,
    run_scored,
    scores,
)
from support.families import FAMILIES
from vllm_backend_errors import RefusalError
from vllm_backend_plugin import cli
from vllm_backend_plugin.system import host

GIB = 1 << 30
INT8 = ["--quantization", "smoothquant"]


@pytest.fixture
def doctor_errors(vllm_logging, capsys):
    def run(*arguments):
        capsys.readouterr()
        status = cli.run(["doctor", "--json", *map(str, arguments)])
        printed = capsys.readouterr().out
        errors = json.loads(printed[printed.index("{\n") :])["errors"]
        assert status == bool(errors)
        return errors

    return run


def refusal_of_serving(model, **options):
    with pytest.raises(RefusalError) as refusal, engine(model, **options):
        pass
    return str(refusal.value)


@pytest.fixture
def smollm_17b(tmp_path):
    """It has that model's sizes, in a sparse file. Its tensors' names would not load."""
    save_tiny(tmp_path, "llama")
    update_config(tmp_path, dtype="bfloat16")
    size, count = 2 * 2048 * 8192, 102
    tensors = {
        str(i): {"dtype": "BF16", "shape": [2048, 8192], "data_offsets": [i * size, (i + 1) * size]}
        for i in range(count)
    }
    header = json.dumps(tensors).encode()
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + count * size)
    return tmp_path


def test_a_model_that_does_not_fit_is_refused_alike(smollm_17b, doctor_errors, monkeypatch, capsys):
    # This is about what a limit of 3 GiB leaves.
    monkeypatch.setattr(host, "free_memory", lambda workers: 2 * GIB)
    (error,) = doctor_errors(smollm_17b)
    assert re.search(r"weights take 3\.19 GiB, and 2\.00 GiB is free\. Give the server", error)
    assert refusal_of_serving(smollm_17b) == error

    # A conversion holds one layer at a time, so it needs less than the float model's size.
    assert doctor_errors(smollm_17b, *INT8) == []
    monkeypatch.setattr(host, "free_memory", lambda workers: 1400 << 20)
    (error,) = doctor_errors(smollm_17b, *INT8)
    assert re.match(r"Serving needs \S+ GiB of memory, of which the weights take 1\.", error)
    (error,) = doctor_errors(smollm_17b, "--quantization=smoothquant_w4a8")
    assert re.match(r"Quantizing needs 2\.00 GiB.*1\.37 GiB is free", error)
    assert refusal_of_serving(smollm_17b, quantization="smoothquant_w4a8") == error

    assert cli.run(["quantize", str(smollm_17b), str(smollm_17b / "int8"), "--bits=4"]) == 1
    assert re.search(r"error: Quantizing needs \S+ GiB.*1\.37 GiB is free", capsys.readouterr().err)
    assert not (smollm_17b / "int8").exists()


def test_the_memory_check_can_be_turned_off(tmp_path, doctor_errors, monkeypatch):
    save_tiny(tmp_path, "llama")
    monkeypatch.setattr(host, "free_memory", lambda workers: 1 << 20)
    assert doctor_errors(tmp_path)[0].endswith("VBP_CHECK_MEMORY=0 tries anyway.")
    monkeypatch.setenv("VBP_CHECK_MEMORY", "0")
    assert doctor_errors(tmp_path) == []


def test_other_processes_in_the_cgroup_count(tmp_path, doctor_errors, monkeypatch):
    save_tiny(tmp_path, "llama")
    files = {"memory.max": str(16 * GIB), "memory.stat": f"anon {GIB}\nfile {15 * GIB}"}
    lay_out_cgroups("0::/", files, tmp_path, monkeypatch)
    assert doctor_errors(tmp_path) == []
    (tmp_path / "memory.stat").write_text(f"anon {16 * GIB}\nfile 0\n")
    assert "Give the server more memory" in refusal_of_serving(tmp_path)


def test_a_refusal_that_only_building_the_model_shows(tmp_path, doctor_errors):
    config = tiny_config("ZayaForCausalLM")
    AutoModelForCausalLM.from_config(AutoConfig.for_model(**config)).save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    (error,) = doctor_errors(tmp_path)
    assert "the recurrent layer ZayaCCA" in error
    assert refusal_of_serving(tmp_path, max_num_batched_tokens=256) == error


def test_a_window_that_the_model_would_ignore(tmp_path, doctor_errors):
    FAMILIES["Qwen3-MoE"].save(tmp_path)
    layers = ["full_attention", "sliding_attention", "full_attention"]
    update_config(tmp_path, layer_types=layers, sliding_window=16, use_sliding_window=True)
    update_config(tmp_path, architectures=["Qwen3MoeForCausalLM"])
    (error,) = doctor_errors(tmp_path)
    assert "layer 1 a sliding_window of 16" in error
    assert refusal_of_serving(tmp_path) == error


def test_a_stray_adapter_stops_neither(tmp_path, doctor_errors):
    oracle = save_tiny(tmp_path, "llama")
    save_file({"base_model.lora_A.weight": torch.ones(2)}, tmp_path / "adapter_model.safetensors")
    assert doctor_errors(tmp_path) == []
    assert largest_error(scores(tmp_path, dtype="float32"), oracle) < 2e-3


def test_the_default_xlm_roberta_config_gets_a_verdict(tmp_path, doctor_errors):
    AutoConfig.for_model("xlm-roberta").save_pretrained(tmp_path)
    (error,) = doctor_errors(tmp_path)
    assert "position_embedding_type" in error  # vLLM needs it, and transformers no longer writes it


def test_a_config_with_a_bom_is_named(tmp_path, doctor_errors, capsys):
    save_tiny(tmp_path, "llama")
    config = tmp_path / "config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig")
    (error,) = doctor_errors(tmp_path)
    assert re.fullmatch(rf"{config} is not valid JSON: .*save it as UTF-8 without a BOM\.", error)
    assert refusal_of_serving(tmp_path) == error
    assert cli.run(["quantize", str(tmp_path), str(tmp_path / "int8")]) == 1
    assert capsys.readouterr().err == f"error: {error}\n"


def test_what_is_not_used_is_not_refused(tmp_path):
    oracle = save_tiny(tmp_path, "llama")
    save_tokenizer(tmp_path / "tokenizer")
    for name in ("generation_config.json", "tokenizer_config.json"):
        (tmp_path / name).write_text("{")
    options = {"generation_config": "vllm", "tokenizer": str(tmp_path / "tokenizer")}
    scored = scores(tmp_path, dtype="float32", attention_backend="auto", **options)
    assert largest_error(scored, oracle) < 2e-3


def test_int8_points_to_smoothquant(tmp_path, doctor_errors):
    (error,) = doctor_errors(tmp_path, "--quantization", "int8")
    assert "For int8, use --quantization smoothquant" in error
    assert refusal_of_serving(tmp_path, quantization="int8") == error


def test_gemma4_is_not_blamed_for_the_backend_that_vllm_picks(tmp_path, doctor_errors):
    """vLLM picks one because its layers have two head sizes."""
    sizes = {"head_dim": 16, "global_head_dim": 32, "sliding_window": 16, "num_hidden_layers": 4}
    sizes |= {"vocab_size_per_layer_input": TINY["vocab_size"], "hidden_size_per_layer_input": 16}
    layers = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
    oracle = save_tiny(tmp_path, "gemma4_text", **sizes, **layers)
    assert doctor_errors(tmp_path) == []
    assert largest_error(scores(tmp_path, dtype="float32"), oracle) < 2e-3


def test_gemma3_serves_text_alone_when_asked(tmp_path, doctor_errors):
    text = TINY | {"head_dim": 32, "sliding_window": 16, "sliding_window_pattern": 3}
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    config = Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    oracle = Gemma3ForConditionalGeneration._from_config(config, attn_implementation="eager").eval()
    for name, parameter in oracle.named_parameters():
        parameter.data = random_values(name, parameter.shape)
    oracle.save_pretrained(tmp_path)
    save_tokenizer(tmp_path)

    assert "processor" in doctor_errors(tmp_path)[0]  # The folder has none.
    assert doctor_errors(tmp_path, "--language-model-only") == []
    scored = scores(tmp_path, dtype="float32", language_model_only=True)
    assert largest_error(scored, oracle) < 2e-3


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_vllms_batch_invariant_mode(dtype, tmp_path, monkeypatch, set_threads):
    """test_invariance.py shows the same of int8."""
    save_tiny(tmp_path, "llama")
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with engine(tmp_path, dtype=dtype, max_num_batched_tokens=37) as llm:
        alone = [run_scored(llm, [prompt])[0] for prompt in random_prompts()]
        set_threads(3)
        assert_identical(run_scored(llm, random_prompts()), alone)


def test_batch_invariance_is_refused_where_it_does_not_hold(tmp_path, monkeypatch):
    save_tiny(tmp_path, "gpt2")
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert "because it keeps vLLM's forward. Unset it" in refusal_of_serving(tmp_path)


NO_SUCH = {"architectures": ["NewForCausalLM"], "model_type": "new"}
MLX = {"group_size": 64, "bits": 4}


@pytest.mark.parametrize(
    ("config", "options", "cause"),
    [
        ({"architectures": ["NewModel"]}, {"model_impl": "vllm"}, "architecture NewModel. Serve"),
        (NO_SUCH, {}, "model type `new`"),
        (NO_SUCH | {"auto_map": {"AutoConfig": "own.Config"}}, {}, "--trust-remote-code"),
        ({"quantization": MLX, "quantization_config": MLX}, {}, "an MLX checkpoint"),
        ({"quantization": MLX | {"mode": "mxfp4"}}, {}, "an MLX checkpoint"),
        ({"intermediate_size": 64}, {}, "Restore the model's own config"),
        ({"num_key_value_heads": 1}, {}, "Restore the model's own config"),
        ({}, {"max_model_len": 99_999}, "max_model_len (99999) is greater"),
        ({}, {"max_num_seqs": 100}, "max_num_seqs (100)"),
        ({}, {"tensor_parallel_size": 3}, "divisible by tensor parallel size (3)"),
        ({}, {"enable_prompt_embeds": True}, "prompt embeddings"),
        ({}, {"speculative_config": {"method": "ngram"}}, "num_speculative_tokens"),
        ({}, {"enable_lora": True, "max_loras": 4, "max_cpu_loras": 1}, "max_cpu_loras"),
        ({}, {"dtype": "int3"}, "dtype: Input should be"),
        ({}, {"kv_cache_memory_bytes": 100}, "Raise --kv-cache-memory-bytes"),
        ({}, {"kv_cache_memory_bytes": 60_000, "max_model_len": 256}, "lower --max-model-len"),
    ],
)
def test_a_common_mistake_is_a_short_refusal(config, options, cause, tmp_path):
    save_tiny(tmp_path, "llama")
    update_config(tmp_path, **config)
    refusal = refusal_of_serving(tmp_path, **options)
    assert cause in refusal
    assert len(refusal) < 1000
    assert "\n" not in refusal


def test_a_missing_model_is_a_refusal(tmp_path):
    assert "The model cannot be found" in refusal_of_serving(tmp_path / "missing")
    assert "Invalid repository ID or local directory" in refusal_of_serving(tmp_path)


def test_mlx_is_told_from_vllm_mlu_by_its_tensors(tmp_path, doctor_errors):
    save_tiny(tmp_path, "llama")
    update_config(tmp_path, quantization_config=MLX)
    parts = {"weight": torch.zeros(8, 8, dtype=torch.uint32)}
    parts |= {"scales": torch.ones(8, 1), "biases": torch.ones(8, 1)}
    tensors = {f"model.layers.0.mlp.up_proj.{part}": each for part, each in parts.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    (error,) = doctor_errors(tmp_path)
    assert "It is an MLX checkpoint" in error
    assert refusal_of_serving(tmp_path) == error
