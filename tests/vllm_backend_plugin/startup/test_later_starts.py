"""A later start finds its conversion again, and reads only what it serves from."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub.constants
import psutil
import pytest
import torch
from gguf import GGUFReader
from vllm.engine.arg_utils import EngineArgs

from support.checkpoints import SMOLLM, save_tiny
from support.engines import assert_identical, engine, quantize, random_prompts, run_scored
from support.hub import hub
from vllm_backend_errors import RefusalError
from vllm_backend_plugin.startup import conversions
from vllm_backend_plugin.system import folders
from vllm_backend_plugin.weights import cache
from vllm_backend_plugin.weights.cache import digests
from vllm_backend_plugin.weights.sources.files import find_checkpoint

FIXTURE = next(Path(__file__).parents[2].glob("fixtures/format-2/**/config.json")).parent
GGUF = Path(__file__).parents[2] / "fixtures/gguf/llama-Q4_0.gguf"


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    monkeypatch.setattr(digests, "_is_in_memory", lambda _: False)  # Some hosts' /tmp is.


def conversions_that_copy(converted, monkeypatch):
    """Which entry a start asks for does not depend on how it is filled, and a child is slow."""
    sources = []

    def copy(source, folder, **_):
        sources.append(source)
        shutil.copytree(converted, folder, dirs_exist_ok=True)

    monkeypatch.setattr(conversions, "convert_in_child", copy)
    return sources


def start(model):
    before = psutil.Process().io_counters().read_chars
    with engine(model, quantization="smoothquant") as llm:
        read = psutil.Process().io_counters().read_chars - before
        return read, run_scored(llm, random_prompts([20]))


def test_the_converted_int8_tensors_are_read_only_to_pack_them(tmp_path, monkeypatch):
    save_tiny(model := tmp_path / "llama", "llama", intermediate_size=8192)
    conversions = conversions_that_copy(quantize(model, tmp_path / "int8"), monkeypatch)
    _, first = start(model)
    converted, packed = sorted(cache.entries(), key=lambda entry: "packed" in entry.name)

    read, later = start(model)
    assert_identical(later, first)
    assert folders.size(packed) < read < 1.25 * folders.size(packed)

    checkpoint = find_checkpoint(converted, "hf")
    end = max(each["data_offsets"][1] for each in checkpoint.headers.values())
    with checkpoint.files[0].open("r+b") as shard:
        shard.seek(checkpoint.headers["lm_head.qweight"]["data_offsets"][0] - end, 2)
        shard.write(b"rot")
    shutil.rmtree(packed)
    with pytest.raises(RefusalError, match=r"is damaged\. It has been removed\. Start again"):
        start(model)
    assert_identical(start(model)[1], first)
    assert len(conversions) == 2


def test_online_and_offline_share_one_entry(monkeypatch):
    conversions = conversions_that_copy(FIXTURE, monkeypatch)
    online = EngineArgs(SMOLLM, quantization="smoothquant").create_engine_config()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    offline = EngineArgs(SMOLLM, quantization="smoothquant").create_engine_config()
    assert offline.model_config.model != online.model_config.model
    assert len(conversions) == 1
    assert [entry.name[:-17] for entry in cache.entries()] == ["SmolLM2-135M-Instruct"]


def test_a_float_model_that_is_edited_in_place_is_converted_again(tmp_path, monkeypatch):
    save_tiny(model := tmp_path / "llama", "llama", intermediate_size=8192)
    conversions = conversions_that_copy(FIXTURE, monkeypatch)
    for edits in (False, False, True):
        if edits:
            flip_a_bit(model / "model.safetensors")
        EngineArgs(str(model), quantization="smoothquant").create_engine_config()
    assert len(conversions) == 2


def flip_a_bit(file, from_end=2):
    """It keeps the file's size and its mtime."""
    status, data = file.stat(), bytearray(file.read_bytes())
    data[-from_end] ^= 1
    file.write_bytes(data)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_a_gguf_copy_shares_its_weights_until_it_is_edited(tmp_path):
    original, copy = (shutil.copy(GGUF, tmp_path / name) for name in ("a.gguf", "b.gguf"))

    def served(file):
        with engine(file) as llm:
            return run_scored(llm, random_prompts([20]), new_tokens=1)

    def packed():
        return [entry for entry in cache.entries() if "-packed-" in entry.name]

    first = served(original)
    assert_identical(served(copy), first)
    assert len(packed()) == 1

    (tensor,) = (each for each in GGUFReader(GGUF).tensors if each.name == "blk.0.ffn_up.weight")
    flip_a_bit(copy, from_end=GGUF.stat().st_size - tensor.data_offset - 1)  # in a scale
    assert not torch.equal(served(copy)[0][1], first[0][1])
    assert len(packed()) == 2


@pytest.mark.slow  # The hub's client tries again for a while.
def test_a_downloaded_model_starts_while_the_hub_is_down():
    huggingface_hub.snapshot_download(SMOLLM, allow_patterns=["*.json", "model.safetensors"])
    script = (
        "from vllm import LLM\n"
        f"llm = LLM({SMOLLM!r}, kv_cache_memory_bytes=64 << 20)\n"
        "print('Serving', llm.model_config.served_model_name)"
    )
    with hub({}, 503) as url:
        printed = subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | {"HF_ENDPOINT": url}, text=True
        )
    assert f"Serving {SMOLLM}\n" in printed
