"""One rule finds a checkpoint's files, for serving, quantizing and judging it."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from support.checkpoints import save_tiny
from support.engines import (
    assert_no_worse_than_plain_int8,
    engine,
    largest_error,
    quantize,
    scores,
)
from vllm_backend_plugin.weights.sources.files import find_checkpoint

INDEX = "model.safetensors.index.json"


def fill(folder, names):
    """Each file gets a tensor of its own, and an index lists the files that are called shard."""
    for name in names:
        tensors = {name: torch.ones(2)}
        if name.endswith(".json"):
            suffix = name.split(".")[1]
            shards = {n: n for n in names if n.startswith("shard") and n.endswith(suffix)}
            (folder / name).write_text(json.dumps({"weight_map": shards}))
        elif name.endswith(".safetensors"):
            save_file(tensors, folder / name)
        else:
            torch.save(tensors, folder / name)


@pytest.mark.parametrize(
    ("load_format", "wanted", "others"),
    [
        ("hf", ["model.safetensors"], ["model_old.safetensors", "pytorch_model.bin"]),
        ("hf", ["model.safetensors"], [INDEX, "shard1.safetensors"]),
        ("hf", ["shard1.safetensors", "shard2.safetensors"], [INDEX, "old.safetensors"]),
        ("hf", ["pytorch_model.bin"], ["adapter_model.safetensors", "training_args.bin"]),
        ("hf", ["shard1.bin"], ["pytorch_model.bin.index.json", "old.bin"]),
        (
            "hf",
            ["rank0.safetensors", "rank1.safetensors"],
            ["adapter_model.safetensors", "consolidated.safetensors", "._rank0.safetensors"],
        ),
        ("hf", ["consolidated.safetensors"], ["optimizer.pt"]),
        ("mistral", ["consolidated.safetensors"], ["model.safetensors"]),
    ],
)
def test_which_files_hold_the_weights(load_format, wanted, others, tmp_path):
    fill(tmp_path, wanted + others)
    checkpoint = find_checkpoint(tmp_path, load_format)
    assert [file.name for file in checkpoint.files] == list(checkpoint.headers) == wanted


def test_a_config_may_name_the_file(tmp_path):
    fill(tmp_path, ["model.safetensors", "tuned.safetensors"])
    (tmp_path / "config.json").write_text('{"transformers_weights": "tuned.safetensors"}')
    assert find_checkpoint(tmp_path, "hf").files == [tmp_path / "tuned.safetensors"]


def test_a_shard_that_is_missing_is_named(tmp_path):
    fill(tmp_path, [INDEX, "shard1.safetensors", "shard2.safetensors"])
    (tmp_path / "shard2.safetensors").unlink()
    with pytest.raises(ValueError, match=r"shard2\.safetensors is missing"):
        find_checkpoint(tmp_path, "hf")


def test_an_index_with_none_of_its_shards_is_passed_over(tmp_path):
    fill(tmp_path, ["part-1.safetensors"])
    (tmp_path / "pytorch_model.bin.index.json").write_text('{"weight_map": {"a": "gone.bin"}}')
    assert find_checkpoint(tmp_path, "hf").files == [tmp_path / "part-1.safetensors"]


def test_strays_are_neither_served_nor_quantized(tmp_path):
    save_tiny(tmp_path, "llama", tie_word_embeddings=True)
    tensors = load_file(tmp_path / "model.safetensors")
    stale = {name: torch.randn_like(tensor) for name, tensor in tensors.items()}
    stale["lm_head.weight"] = torch.randn_like(tensors["model.embed_tokens.weight"])
    save_file(stale, tmp_path / "model_old.safetensors")
    fill(tmp_path, ["adapter_model.safetensors", "consolidated.safetensors"])
    (tmp_path / "interrupted.safetensors").write_bytes(b"half")
    oracle = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)

    assert largest_error(scores(tmp_path, dtype="float32"), oracle) < 2e-3
    assert_no_worse_than_plain_int8(scores(quantize(tmp_path, tmp_path / "int8")), oracle)


def test_a_tensor_that_occurs_twice_is_refused(tmp_path):
    save_tiny(tmp_path, "llama")
    (tmp_path / "model.safetensors").rename(tmp_path / "new.safetensors")
    save_file({"model.norm.weight": torch.ones(128)}, tmp_path / "old.safetensors")
    message = r"model\.norm\.weight is in both \S+new\.safetensors and \S+old\.safetensors"
    with pytest.raises(ValueError, match=message), engine(tmp_path):
        pass
