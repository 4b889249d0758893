"""GGUF models in real engines, under each way of naming them."""

import json
import shutil
from itertools import product

import huggingface_hub
import pytest
import torch
from vllm.engine.arg_utils import EngineArgs
from vllm.transformers_utils.repo_utils import hf_api

from server import serve
from support.checkpoints import save_tokenizer
from support.engines import (
    assert_identical,
    engine,
    largest_error,
    one_step,
    random_prompts,
    run_scored,
    scores,
    token_kl,
)
from support.gguf_models import (
    EVERY_TYPE,
    FIXTURES,
    ORIGINALS,
    TEXTS,
    dequantized_llama,
    fixture,
    options_and_oracle,
    rewritten,
    stored_weights,
)
from support.hub import hub
from vllm_backend_errors import RefusalError
from vllm_backend_models.gguf import parameters
from vllm_backend_ops.formats.grouped_rows import HEADER_BYTES
from vllm_backend_plugin import cli
from vllm_backend_plugin.startup.arguments import checked_config
from vllm_backend_plugin.weights.sources.files import open_shard
from vllm_backend_plugin.weights.sources.gguf.locating import find_gguf, with_default_tag

PARTS = sorted(FIXTURES.glob("*-of-*"))
QUANTIZED = [name for name in ORIGINALS if name != "mistral"]
# The default run starts the first families, and the most different of the rest.
QUICK = {"llama", "qwen2", "qwen3", "qwen3-moe", "phi3", "gemma2", "gpt-oss"}
QUICK |= {"olmo3", "qwen3.5", "granite4-moe", "deepseek-v3", "gemma4", "hunyuan-moe"}
SPLITS = "tensor_parallel_size", "pipeline_parallel_size"
# From any checkpoint, Gemma4's per-layer inputs need one stage, and one quantized group one rank.
REFUSED_SPLITS = {("gemma4", "pipeline_parallel_size"), ("granite4", "tensor_parallel_size")}
WORST_KL = 0.004
# Transformers takes LongRoPE's long factors only for long prompts, and vLLM for all.
PROMPTS = random_prompts((40, 70, 150))


def config_of(model, **options):
    return checked_config(EngineArgs(str(model), **options)).model_config


@pytest.fixture
def run(capsys):
    def run(*arguments):
        status = cli.run([*map(str, arguments), "--json"])
        printed = capsys.readouterr().out
        return status, json.loads(printed[printed.rindex("\n{") if "\n{" in printed else 0 :])

    return run


@pytest.mark.parametrize(
    "name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in QUANTIZED]
)
def test_each_family_answers_as_its_original_on_the_fused_decoder(name, backend):
    options, oracle = options_and_oracle(ORIGINALS[name])
    with engine(fixture(name), **options) as llm:
        scored = run_scored(llm, PROMPTS)
        functions, counts = one_step(llm, backend)
    assert token_kl(scored, oracle).max() < WORST_KL
    assert functions.count("decoder_layer_forward_base") == oracle.config.num_hidden_layers
    assert counts["group_scaled_embedding"] == (2 if name == "gemma4" else 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", QUANTIZED)
def test_a_later_start_in_the_default_dtype_answers_as_the_first(name):
    assert_identical(*(scores(fixture(name), PROMPTS[:1], max_model_len=256) for _ in range(2)))


def test_a_float_file_is_a_float_model():
    config = config_of(fixture("mistral"))
    assert (config.dtype, config.quantization) == (torch.float16, None)
    scored = scores(fixture("mistral"), dtype="float32")
    assert largest_error(scored, ORIGINALS["mistral"].model()) < 1e-4


def test_every_type_is_served_and_a_later_start_repacks_nothing(monkeypatch):
    path = fixture("every-type")
    scored = scores(path, dtype="float32")
    assert token_kl(scored, dequantized_llama(path, EVERY_TYPE.config())).max() < WORST_KL
    monkeypatch.delattr(parameters, "repack")
    assert_identical(scores(path, dtype="float32", max_num_seqs=1), scored)


def test_the_narrow_types_are_served_and_doctor_counts_their_size_in_memory(run):
    path, oracle = fixture("narrow-types"), EVERY_TYPE.model()
    for name, values in stored_weights(path):  # They are llama.cpp's, as another test shows.
        oracle.get_parameter(name).data = values
    assert token_kl(scores(path, dtype="float32"), oracle).max() < WORST_KL
    shard = open_shard(path)
    rows = [shard.get_tensor(name) for name in shard.headers() if name.endswith("qweight")]
    packed = sum(each[:, HEADER_BYTES:].numel() for each in rows)
    norms = 5 * 256 * 2
    assert run("doctor", path)[1]["model"]["weight_bytes"] == packed + norms


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "split"), [each for each in product(QUANTIZED, SPLITS) if each not in REFUSED_SPLITS]
)
def test_two_workers(name, split):
    options, oracle = options_and_oracle(ORIGINALS[name])
    scored = scores(fixture(name), PROMPTS, **options, **{split: 2})
    assert token_kl(scored, oracle).max() < WORST_KL


def test_a_folder_a_tag_any_part_and_a_blob_all_name_the_model(tmp_path):
    for part in PARTS:
        shutil.copy(part, tmp_path)
    (tmp_path / "mmproj-F16.gguf").write_bytes(b"")
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')  # Many repositories have one.
    before = sorted(tmp_path.iterdir())
    for spelling in (tmp_path, f"{tmp_path}:q4_0", tmp_path / PARTS[1].name):
        config = config_of(spelling)
        assert (config.hf_config.model_type, config.served_model_name) == ("qwen3", str(spelling))
    assert sorted(tmp_path.iterdir()) == before

    shutil.copy(fixture("mistral"), tmp_path)
    with pytest.raises(ValueError, match=r"has 2 GGUF models\..* mistral-F16, qwen3-Q4_0\.$"):
        config_of(tmp_path)
    assert config_of(f"{tmp_path}:F16").hf_config.model_type == "llama"
    assert config_of(shutil.copy(fixture("phi3"), tmp_path / "sha256-0")).architecture.startswith(
        "Phi3"
    )


def test_drafters_and_importance_matrices_are_passed_over(tmp_path):
    (tmp_path / "MTP").mkdir()
    beside = "MTP/mtp-model-Q8_0", "eagle3-model-Q8_0", "model-dflash-Q8_0", "model.imatrix"
    for name in ("model-Q8_0", *beside):
        (tmp_path / f"{name}.gguf").touch()
    for spelling in (str(tmp_path), f"{tmp_path}:Q8_0", f"{tmp_path}:model-Q8_0"):
        assert find_gguf(spelling) == tmp_path / "model-Q8_0.gguf"
    (own := tmp_path / "model-imatrix-Q4_0.gguf").touch()
    assert find_gguf(f"{tmp_path}:Q4_0") == own


@pytest.mark.parametrize(
    ("names", "tag"),
    [
        ("a-Q8_0.gguf a-UD-Q4_K_M.gguf a-Q4_K_M.gguf mtp-a-Q4_K_M.gguf", ":a-Q4_K_M"),
        ("a-F16.gguf a-Q8_0.gguf mmproj-Q4_K_M.gguf", ":a-Q8_0"),
        ("a-IQ2_M.gguf config.json", ":a-IQ2_M"),
        ("a-Q4_K_M.gguf model.safetensors", ""),
    ],
)
def test_a_repository_with_no_tag_gives_the_file_that_llama_cpp_takes(names, tag, monkeypatch):
    with hub(dict.fromkeys(names.split(), b"")) as url:
        monkeypatch.setattr(hf_api(), "endpoint", url)
        assert with_default_tag("owner/a-GGUF", revision=None, token=False) == f"owner/a-GGUF{tag}"


def test_a_repository_with_no_tag_is_served_and_later_without_the_hub(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    files = {"a-Q4_K_M.gguf": fixture("llama").read_bytes(), "a-Q8_0.gguf": b"?"}
    for served, status in ((files, 200), ({}, 503)):
        with hub(served, status) as url:
            monkeypatch.setattr(hf_api(), "endpoint", url)
            config = config_of("owner/a-GGUF")
        assert (config.served_model_name, config.hf_config.model_type) == ("owner/a-GGUF", "llama")
    with hub(dict.fromkeys(["b-F16.gguf", "b-Q6_K.gguf"], b"?")) as url:
        monkeypatch.setattr(hf_api(), "endpoint", url)
        with pytest.raises(RefusalError, match=r"after a colon.* It has b-F16, b-Q6_K\."):
            config_of("owner/b-GGUF")


def test_a_model_that_is_both_whole_and_in_parts_is_taken_whole(tmp_path):
    for part in PARTS:
        shutil.copy(part, tmp_path)
    whole = shutil.copy(fixture("qwen2"), tmp_path / "qwen3-Q4_0.gguf")
    assert find_gguf(str(tmp_path)) == find_gguf(f"{tmp_path}:Q4_0") == whole


def test_a_gguf_beside_a_checkpoint_is_passed_over(tmp_path):
    ORIGINALS["qwen2"].model().save_pretrained(tmp_path)
    shutil.copy(fixture("llama"), tmp_path)
    assert config_of(tmp_path).model == str(tmp_path)


def test_a_file_that_is_replaced_is_read_anew(tmp_path):
    path = tmp_path / "model.gguf"
    first, second = (config_of(shutil.copy(fixture(name), path)) for name in ("llama", "qwen2"))
    assert (first.hf_config.model_type, second.hf_config.model_type) == ("llama", "qwen2")
    assert first.tokenizer != second.tokenizer


def test_the_flags_of_vllms_own_loader_and_overrides_are_taken():
    flags = dict.fromkeys(["quantization", "load_format", "config_format"], "gguf")
    overrides = {"hf_overrides": {"rope_theta": 123.0}, "served_model_name": "mine"}
    config = config_of(fixture("qwen2"), tokenizer=str(fixture("llama")), **flags, **overrides)
    assert (config.hf_config.rope_parameters["rope_theta"], config.served_model_name) == (
        123,
        "mine",
    )
    assert config.tokenizer == config_of(fixture("llama")).tokenizer


def test_the_originals_config_and_tokenizer_supply_what_a_file_lacks(tmp_path):
    """Mistral's window is one thing that the converter drops."""
    unknown = {"llama.novelty": 1, "tokenizer.ggml.model": "rwkv"}
    path = rewritten(fixture("mistral"), tmp_path / "model.gguf", unknown)
    original = ORIGINALS["mistral"].model()
    original.config.update({"sliding_window": 20, "architectures": ["MistralForCausalLM"]})
    original.config.save_pretrained(folder := tmp_path / "original")
    save_tokenizer(folder)
    scored = scores(path, hf_config_path=str(folder), tokenizer=str(folder), dtype="float32")
    assert largest_error(scored, original) < 1e-4


def test_a_tag_downloads_its_parts_alone_and_then_works_offline(tmp_path, monkeypatch, run):
    wanted = [f"Q4_0/{part.name}" for part in PARTS]
    files = {name: part.read_bytes() for name, part in zip(wanted, PARTS, strict=True)}
    files |= dict.fromkeys(["qwen3-IQ4_0.gguf", "qwen3-Q4_0_4_4.gguf", "mmproj-Q4_0.gguf"], b"?")
    files["qwen3-Q8_0-00001-of-00002.gguf"] = b"?"
    mamba = rewritten(fixture("llama"), tmp_path / "mamba", {"general.architecture": "mamba"})
    files["mamba-Q5_0.gguf"] = mamba.read_bytes()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))

    def downloaded():
        return sorted(file.name for file in tmp_path.rglob("*.gguf"))

    with hub(files) as url:
        monkeypatch.setattr(hf_api(), "endpoint", url)
        with pytest.raises(
            ValueError, match=r"owner/repo has no GGUF models for Q6_K.* qwen3-Q4_0"
        ):
            config_of("owner/repo:Q6_K")
        with pytest.raises(RefusalError, match=r"lacks qwen3-Q8_0-00002-of-00002\.gguf"):
            config_of("owner/repo:Q8_0")
        with pytest.raises(ValueError, match=r"repo/mamba-Q5_0\.gguf has the architecture mamba"):
            config_of("owner/repo:Q5_0")
        assert "Only the header" in run("doctor", "owner/repo:Q4_0")[1]["warnings"][-1]
        assert downloaded() == []
        online = config_of("owner/repo:Q4_0")
        assert downloaded() == [part.name for part in PARTS]
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        assert config_of("owner/repo:Q4_0").model == online.model
        with pytest.raises(RefusalError, match="has not been downloaded"):
            config_of("owner/other:Q4_0")
    assert (online.served_model_name, online.hf_config.model_type) == ("owner/repo:Q4_0", "qwen3")


def test_doctor_reports_a_file_and_what_is_wrong_with_one(run, tmp_path):
    status, report = run("doctor", path := fixture("gpt-oss"))
    facts = report["model"]
    assert (status, facts["name"], facts["weight_bits"]) == (0, str(path), 4)
    assert sorted(facts["gguf_types"].split(", ")) == ["MXFP4", "Q4_0"]
    assert facts["forward"] == "the fused decoder, as GPT-OSS"
    assert 0.7 < facts["weight_bytes"] / path.stat().st_size < 1  # The rest is its header.
    (tmp_path / "short.gguf").write_bytes(path.read_bytes()[:-100])
    status, report = run("doctor", tmp_path / "short.gguf")
    assert (status, "short.gguf is cut short" in report["errors"][0]) == (1, True)


def test_eval_compares_a_file_with_its_original(run, tmp_path):
    shutil.copytree(config_of(fixture("qwen2")).tokenizer, folder := tmp_path / "original")
    ORIGINALS["qwen2"].model().save_pretrained(folder)
    (text := tmp_path / "text.txt").write_text("\n".join(TEXTS))
    status, result = run("eval", fixture("qwen2"), "--reference", folder, "--text", text)
    assert (status, result["tokens"] > 100) == (0, True)
    assert 0 < result["mean_kl"] < WORST_KL


@pytest.mark.slow
def test_a_server_answers_under_the_files_name(tmp_path):
    path = str(fixture("llama"))
    with serve([path, "--kv-cache-memory-bytes", "16M"], tmp_path / "log") as server:
        assert json.loads(server.get("/v1/models"))["data"][0]["id"] == path
        grammar = {"structured_outputs": {"choice": ["red fox", "blue"]}}
        (choice,) = server.complete(model=path, prompt="A", max_tokens=20, **grammar)["choices"]
    assert choice["text"] in ("red fox", "blue")
