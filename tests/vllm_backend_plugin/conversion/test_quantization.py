"""Converting float models, and reading our own format."""

import json
import re
import shutil
from itertools import product
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.quantization.fp8 import Fp8Config

from support.checkpoints import save_tiny
from support.engines import (
    assert_no_worse_than_plain_int8,
    engine,
    mean_kl,
    one_step,
    quantize,
    random_prompts,
    run_scored,
)
from support.hunyuan import EXPERTS, save_hunyuan
from support.int8_formats import with_stored_int8
from support.numerics import hadamard
from support.rounding import assert_rounds_as
from vllm_backend_errors import RefusalError
from vllm_backend_plugin.conversion import shards
from vllm_backend_plugin.conversion.child import convert_in_child
from vllm_backend_plugin.conversion.evaluation.texts import Text
from vllm_backend_plugin.conversion.source import Source
from vllm_backend_plugin.conversion.transform import (
    Channels,
    InputTransform,
    Trial,
    smoothing,
    with_random_signs,
)
from vllm_backend_plugin.quantization import (
    SmoothQuantConfig,
    is_per_token_smoothquant,
    is_smoothquant,
)
from vllm_backend_plugin.weights.schemes.mlu import WeightOnlyConfig

WEIGHTS = "model-00001.safetensors"


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    model = save_tiny(folder, "llama", tie_word_embeddings=True, intermediate_size=200)
    return model, quantize(folder, folder / "int8")


def test_predicates():
    for predicate in (is_smoothquant, is_per_token_smoothquant):
        assert predicate(SmoothQuantConfig())
        assert not predicate(None)
        assert not predicate(Fp8Config())
        assert not predicate(WeightOnlyConfig())
    static = SmoothQuantConfig(input_quant_method="per_tensor", quant_mode="SmoothQuant")
    assert is_smoothquant(static)
    assert not is_per_token_smoothquant(static)


@pytest.mark.parametrize("inputs", ["per_token", "per_tensor", None])
def test_predicates_go_by_the_name_of_a_vendors_config(inputs):
    class VendorConfig(Fp8Config):
        @classmethod
        def get_name(cls):
            return "SmoothQuant"

    config, other = VendorConfig(), Fp8Config()
    if inputs:
        config.input_quant_method = other.input_quant_method = inputs
    assert is_smoothquant(config)
    assert is_per_token_smoothquant(config) == (inputs == "per_token")
    assert not is_per_token_smoothquant(other)


def test_the_stored_tensors_mean_what_the_format_says(converted):
    model, folder = converted
    stored = load_file(folder / WEIGHTS)
    linears = {n: m.weight for n, m in model.named_modules() if isinstance(m, torch.nn.Linear)}
    for name, weight in linears.items():
        qweight, scale, smooth, block = (
            stored.pop(f"{name}.{part}")
            for part in ("qweight", "per_channel_scale", "smooth", "rotation_block")
        )
        assert int(block) == (8 if "down_proj" in name else 64)
        rotation = torch.block_diag(*[hadamard(int(block))] * (len(smooth) // int(block)))
        exact = (weight / smooth).double() @ rotation / scale[:, None]
        assert qweight.dtype == torch.int8
        assert (qweight - exact).abs().max() <= 0.501
        assert smooth.std() > 0
    mean_input, mean_output = (stored.pop(f"lm_head.mean_{side}") for side in ("input", "output"))
    torch.testing.assert_close(mean_output, model.lm_head.weight @ mean_input)
    assert mean_input.std() > 0
    assert all("norm" in name or "embed_tokens" in name for name in stored)


def test_smoothing_balances_inputs_against_weights():
    weights = Channels(torch.tensor([[4.0, -1, 1, 0], [0, 1, -1, 0]]))
    inputs = Channels(torch.tensor([[1.0, -100, 1, 0]]))
    inputs.observe(torch.tensor([[1.0, 0, 1, 0]]))
    assert smoothing(weights, inputs, 0.5, mixed=False).tolist() == pytest.approx([2, 0.1, 1, 1])
    assert smoothing(weights, inputs, 1, mixed=False).tolist() == pytest.approx([1, 0.01, 1, 100])
    by_energy = [8**0.25, 5000**-0.25, 1, 1]
    assert smoothing(weights, inputs, 0.5, mixed=True).tolist() == pytest.approx(by_energy)


def test_centred_sizes_are_measured_from_the_mean():
    inputs = Channels(torch.tensor([[1000.0, -1], [1003, -4]]))
    inputs.observe(torch.tensor([[1000.0, 5]]))
    inputs.centre()
    assert (inputs.mean.tolist(), inputs.peaks.tolist()) == ([1001, 0], [2, 5])
    assert inputs.squares.tolist() == [6, 42]


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("rotation", [1, 64])
def test_the_search_finds_the_least_real_error(static, rotation):
    x = torch.randn(300, 256) * torch.randn(256).mul(1.5).exp()
    weight = torch.randn(200, 256) * torch.randn(256).mul(0.5).exp()
    turn = torch.block_diag(*[hadamard(rotation)] * (256 // rotation))

    def error(smooth):
        u, w = (x * smooth).double() @ turn, (weight / smooth).double() @ turn
        a = (u.abs().max() if static else u.abs().amax(dim=1, keepdim=True)) / 127
        s = w.abs().amax(dim=1, keepdim=True) / 127
        return (((u / a).round() * a) @ ((w / s).round() * s).T - u @ w.T).square().mean()

    candidates = [smoothing(Channels(weight), Channels(x), a / 10, False) for a in (1, 3, 5, 7, 9)]
    trial = Trial([InputTransform(smooth, rotation) for smooth in candidates])
    for part in x.split(100):
        trial.observe(part)
    assert error(trial.best(weight, Channels(x), static).smooth) == min(map(error, candidates))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("self_attn.k_proj.smooth", lambda t: 2 * t, "It differs from that of another projection"),
        ("mlp.up_proj.per_channel_scale", lambda t: t / 0, "It is not finite"),
        ("mlp.up_proj.qweight", lambda t: t.repeat(2, 1), r"is \[400, 128\], not \[200, 128\]"),
        ("mlp.up_proj.qweight", lambda t: t.float(), "is torch.float32, not torch.int8"),
        ("input_layernorm.weight", lambda t: t[1:].clone(), "It does not fit the config"),
        ("input_layernorm.weight", lambda t: t * torch.nan, "It is not finite"),
    ],
)
def test_a_wrong_tensor_is_named_with_its_file(converted, name, change, message, tmp_path):
    folder = damaged(converted[1], tmp_path, name, change)
    place = f"{folder / WEIGHTS}: cannot load model.layers.1.{name.partition('.')[0]}"
    with pytest.raises(ValueError, match=f"{place}.*{message}"), engine(folder):
        pass


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("mlp.down_proj.rotation_block", lambda t: 8 * t, "is 64, which is no power .* 200 inputs"),
        ("input_layernorm.weight", None, "damaged has no tensor for .*1.input_layernorm.weight"),
        ("mlp.up_proj.qweight", None, "damaged has no tensor for .*1.mlp.gate_up_proj.qweight"),
    ],
)
def test_a_damaged_checkpoint_is_refused(converted, name, change, message, tmp_path):
    folder = damaged(converted[1], tmp_path, name, change)
    with pytest.raises(ValueError, match=message), engine(folder):
        pass


def damaged(whole, scratch, name, change):
    folder = shutil.copytree(whole, scratch / "damaged")
    tensors, name = load_file(whole / WEIGHTS), f"model.layers.1.{name}"
    original = tensors.pop(name)
    save_file(tensors | ({name: change(original)} if change else {}), folder / WEIGHTS)
    return folder


@pytest.mark.parametrize("kept", [0, 100, -1])
def test_a_shard_that_is_cut_short_is_refused_before_any_worker_starts(converted, kept, tmp_path):
    shard = shutil.copytree(converted[1], tmp_path / "cut") / WEIGHTS
    shard.write_bytes(shard.read_bytes()[:kept])
    with pytest.raises(ValueError, match=f"{shard} is cut short"):
        EngineArgs(str(shard.parent)).create_engine_config()


@pytest.mark.parametrize(
    ("version", "name"),
    [
        *product([1, 2], ["per-token", "per-tensor"]),
        (3, "4-bits"),
        *product([3, 4], ["tied-table"]),
    ],
)
def test_each_format_version_still_opens(version, name):
    """Never write these fixtures again: they stand for what users have stored."""
    folder = Path(__file__).parents[2] / f"fixtures/format-{version}" / name
    with engine(folder, skip_tokenizer_init=True, dtype="float32") as llm:
        scored = run_scored(llm, random_prompts([5, 9, 12]))
    assert_rounds_as(scored, with_stored_int8(folder), share=0.5, tolerance=1e-8)


@pytest.mark.parametrize("activations", ["per_token", "per_tensor"])
def test_experts_that_calibration_never_reaches(activations, tmp_path, backend):
    oracle = save_hunyuan(tmp_path, **EXPERTS | {"moe_topk": 2}, num_hidden_layers=2)
    (same_token := tmp_path / "text").write_text("a" * 32)  # which always takes the same experts
    folder = quantize(tmp_path, tmp_path / "int8", Text.read(same_token), activations=activations)
    factors = [
        t
        for n, t in load_file(folder / WEIGHTS).items()
        if re.search(r"experts.*down.*(smooth|int)$", n)
    ]
    assert sum(len(t.unique()) == 1 for t in factors) == len(factors) // 2

    with engine(folder, dtype="float32") as llm:
        scored = run_scored(llm, random_prompts([2, 3, 5, 8]))
        assert_rounds_as(scored, with_stored_int8(folder, oracle), share=0.5, tolerance=1e-8)
        assert ("experts in int8" in one_step(llm, backend)[1]) == (activations == "per_token")


def test_layers_left_in_float_in_an_unpatched_model(tmp_path, backend):
    oracle = save_tiny(tmp_path, "gpt_neox", num_key_value_heads=4, hidden_act="relu")
    folder = quantize(tmp_path, tmp_path / "int8", keep_float=("*.dense_4h_to_h",), alpha="search")
    with engine(folder) as llm:
        assert mean_kl(run_scored(llm, random_prompts()), oracle) < 0.01
        counts = one_step(llm, backend)[1]
    assert (counts["linear"], counts["int8_linear"]) == (3, 10)


def test_a_float_checkpoint_that_lacks_a_tensor_is_refused(tmp_path):
    save_tiny(tmp_path, "mistral")
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["lm_head.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"has no tensor for lm_head\.weight"):
        quantize(tmp_path, tmp_path / "int8")


def test_mistrals_own_format_whose_rotary_pairs_are_neighbours(tmp_path):
    model = save_tiny(tmp_path, "mistral", head_dim=32)
    tensors = {}
    for name, tensor in load_file(tmp_path / "model.safetensors").items():
        if found := re.fullmatch(r"model\.(.*)\.self_attn\.([qk])_proj\.weight", name):
            name = f"{found[1]}.attention.w{found[2]}.weight"
            tensor = tensor.unflatten(0, (-1, 2, 16)).transpose(1, 2).flatten(0, 2)
        tensors[name] = tensor
    save_file(tensors, tmp_path / "model.safetensors")
    with engine(quantize(tmp_path, tmp_path / "int8")) as llm:
        assert_no_worse_than_plain_int8(run_scored(llm, random_prompts()), model)
        with pytest.raises(NotImplementedError, match="cannot reload"):
            llm.collective_rpc("reload_weights")


def test_a_tied_head_that_is_stored_too_in_either_kind_of_file(tmp_path):
    model = save_tiny(tmp_path, "qwen3", tie_word_embeddings=True, num_hidden_layers=1)
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    save_file(tensors, tmp_path / "model.safetensors")
    folder = quantize(tmp_path, tmp_path / "int8", keep_float=("lm_head",))
    assert "lm_head.weight" in load_file(folder / WEIGHTS)

    (tmp_path / "model.safetensors").unlink()
    torch.save(tensors, file := tmp_path / "pytorch_model.bin")
    again = quantize(tmp_path, tmp_path / "again", keep_float=("lm_head",))
    assert (again / WEIGHTS).read_bytes() == (folder / WEIGHTS).read_bytes()
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ValueError, match=f"{file} is cut short"):
        quantize(tmp_path, tmp_path / "cut")


def test_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 100)
    tensors = {
        name: torch.rand(size) for name, size in {"a": 30, "b": 10, "c": 10, "d": 10}.items()
    }
    shards.write_shards(tensors.items(), tmp_path)
    files = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert [file[10] for file in files.values()] == ["1", "2", "2", "3"]
    assert all(torch.equal(load_file(tmp_path / files[n])[n], tensors[n]) for n in tensors)


def test_a_failed_conversion_shows_its_cause(tmp_path, capfd):
    model = save_tiny(tmp_path, "llama")
    model.lm_head.weight.data[5, 5] = torch.nan
    model.save_pretrained(tmp_path)
    (tmp_path / "int8").mkdir()
    with pytest.raises(RefusalError, match=r"cannot load lm_head\.weight\. It is not finite"):
        convert_in_child(Source(str(tmp_path)), tmp_path / "int8", ranks=1)
    assert "Traceback" not in capfd.readouterr().err


def test_a_wide_rotation_spreads_a_mean_that_all_channels_share():
    """As GELU's outputs do. Its step should be about that of the noise around the mean."""
    x, ones = 1 + torch.randn(8, 2048), torch.ones(2048)
    plain, signed = (InputTransform(s, 2048).steps(x) for s in (ones, with_random_signs(ones)))
    assert signed.max() * 127 < 7 < 40 < plain.min() * 127
