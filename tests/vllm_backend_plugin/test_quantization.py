import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm.model_executor.layers.quantization.fp8 import Fp8Config

from support.checkpoints import save_tiny
from support.engines import (
    assert_no_worse_than_plain_int8,
    engine,
    quantize,
    random_prompts,
    run_scored,
)
from support.numerics import hadamard
from vllm_backend_plugin.quantization import (
    SmoothQuantConfig,
    is_per_token_smoothquant,
    is_smoothquant,
    shards,
)
from vllm_backend_plugin.quantization.child import convert_in_child
from vllm_backend_plugin.quantization.recipe import InputTransform
from vllm_backend_plugin.quantization.source import Source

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
    assert all("norm" in name or "embed_tokens" in name for name in stored)


def test_smoothing_balances_inputs_against_weights():
    weight, peaks = torch.tensor([[4.0, -1, 1, 0], [1, 0.5, -1, 0]]), torch.tensor([1.0, 100, 1, 0])
    transform = InputTransform.fit(weight, peaks, shards=2)
    assert transform.smooth.tolist() == pytest.approx([2, 0.1, 1, 1])
    assert transform.rotation == 2
    assert InputTransform.fit(weight, None, shards=1).smooth.tolist() == [1] * 4


@pytest.mark.parametrize(
    ("name", "change", "load_format", "message"),
    [
        (
            "self_attn.k_proj.smooth",
            lambda t: 2 * t,
            "auto",
            "1.self_attn.qkv_proj need equal smooth",
        ),
        (
            "mlp.down_proj.rotation_block",
            lambda t: 8 * t,
            "auto",
            "is 64, which does not divide.* 200",
        ),
        ("input_layernorm.weight", None, "auto", "not initialized.*1.input_layernorm.weight"),
        ("mlp.up_proj.qweight", None, "auto", "not initialized.*1.mlp.gate_up_proj.qweight"),
        # A loader that the user has chosen does not look for missing tensors.
        ("mlp.up_proj.qweight", None, "safetensors", "gate_up_proj.qweight is missing"),
        ("mlp.up_proj.per_channel_scale", None, "safetensors", "per_channel_scale is missing"),
    ],
)
def test_a_damaged_checkpoint_is_refused(converted, name, change, load_format, message, tmp_path):
    folder = shutil.copytree(converted[1], tmp_path / "damaged")
    tensors, name = load_file(converted[1] / WEIGHTS), f"model.layers.1.{name}"
    original = tensors.pop(name)
    save_file(tensors | ({name: change(original)} if change else {}), folder / WEIGHTS)
    with pytest.raises(ValueError, match=message), engine(folder, load_format=load_format):
        pass


@pytest.mark.parametrize("change", [{"format_version": 2}, {"weight_precision": "int4"}])
def test_another_format_is_refused(change):
    with pytest.raises(ValueError, match=f"has {next(iter(change))} .*Upgrade"):
        SmoothQuantConfig.from_config(SmoothQuantConfig().to_dict() | change)


def test_a_float_checkpoint_that_lacks_a_tensor_is_refused(tmp_path):
    save_tiny(tmp_path, "mistral")
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["lm_head.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"not initialized.*lm_head\.weight"):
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
    with pytest.raises(RuntimeError, match="failed with status 1; the cause is printed above"):
        convert_in_child(Source(str(tmp_path)), tmp_path / "int8", 1)
    assert (
        "lm_head.weight, or its input during calibration, is not finite" in capfd.readouterr().err
    )
