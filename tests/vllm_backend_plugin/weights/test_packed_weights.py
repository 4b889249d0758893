import shutil
from pathlib import Path

from support.engines import (
    assert_identical,
    engine,
    quantize,
    random_prompts,
    run_scored,
)
from support.gguf_models import fixture
from support.hunyuan import EXPERTS, save_hunyuan
from vllm_backend_ops import ops
from vllm_backend_ops.formats.int8 import Int8Weight
from vllm_backend_plugin.weights import packed
from vllm_backend_plugin.weights.cache import roots


def mapped_file(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        begin, end = (int(address, 16) for address in line.split()[0].split("-"))
        if begin <= tensor.data_ptr() < end:
            return Path(line.split()[-1])
    raise AssertionError


def start(model):
    with engine(model) as llm:
        (parameters,) = llm.apply_model(lambda model: dict(model.named_parameters()))
        files = {mapped_file(p) for name, p in parameters.items() if name.endswith("qweight")}
        return files, run_scored(llm, random_prompts([20]))


def test_later_starts_map_what_the_first_one_packed(tmp_path, monkeypatch, plugin_log):
    save_hunyuan(tmp_path, **EXPERTS)
    model = quantize(tmp_path, tmp_path / "int8")
    (file,), first = start(model)
    written = file.stat().st_mtime_ns
    assert file.name == "packed.bin"

    files, second = start(model)
    assert (files, file.stat().st_mtime_ns) == ({file}, written)
    assert_identical(second, first)

    with file.open("r+b") as damaged:
        damaged.seek(1000)
        damaged.write(b"rot")
    files, rebuilt = start(model)
    assert files == {file}
    assert "is damaged, and will be made again" in plugin_log.text
    assert_identical(rebuilt, first)

    monkeypatch.setenv("VLLM_CACHE_ROOT", str(file))  # not even root can make a folder in a file
    monkeypatch.setattr(roots, "_spare_root", lambda: file)
    files, unmapped = start(model)
    assert file not in files
    assert "each start repacks the weights into memory" in plugin_log.text
    assert_identical(unmapped, first)


def test_a_copy_that_would_fill_the_disk_is_not_written(tmp_path, monkeypatch, plugin_log):
    model, usage = fixture("llama"), shutil.disk_usage(tmp_path)
    _, mapped = start(model)
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=model.stat().st_size))
    _, in_memory = start(model)
    assert not [*tmp_path.rglob("packed.bin")]
    assert "each start repacks the weights into memory" in plugin_log.text
    assert_identical(in_memory, mapped)


def test_the_layout_tells_backends_apart(cpu_backend, monkeypatch):
    native = packed.layout(Int8Weight)
    assert packed.layout(Int8Weight) == native
    monkeypatch.setattr(ops.pack_int8_weight, "kernel", ops.pack_int8_weight.reference)
    assert packed.layout(Int8Weight) != native
