import json
import shutil

import pytest
from transformers import AutoConfig

from support.checkpoints import save_tiny
from support.engines import scores
from vllm_backend_errors import RefusalError
from vllm_backend_ops import ops
from vllm_backend_plugin import cli
from vllm_backend_plugin.system import cgroups


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return str(folder), save_tiny(folder, "llama")


@pytest.fixture
def doctor(capsys):
    def run(*arguments):
        status = cli.run(["doctor", "--json", *arguments])
        printed = capsys.readouterr().out
        report = json.loads(printed[printed.index("{\n") :])
        assert status == (0 if report["ready"] else 1)
        return report

    return run


def test_a_healthy_host_and_model(doctor, llama, backend, vllm_cache):
    report = doctor(llama[0], "--dtype", "float32")
    assert (report["ready"], report["errors"]) == (True, [])
    assert report["backend"]["device"] == backend.device.description
    assert set(report["ops"]) == set(ops.__all__)
    assert "every page" in report["patches"]["vllm.v1.worker.utils._allocate_kv_cache_buffer"]
    assert report["model"]["forward"] == "the fused decoder, as Llama"
    assert report["model"]["weight_bytes"] == 4 * llama[1].num_parameters()

    entries = set(vllm_cache.rglob("*.safetensors"))
    assert cli.run(["doctor", llama[0], "--quantization", "smoothquant"]) == 0
    assert set(vllm_cache.rglob("*.safetensors")) == entries


def test_the_verdict_comes_first_and_the_tables_on_request(capsys):
    assert cli.run(["doctor"]) == 0
    brief = capsys.readouterr().out
    assert cli.run(["doctor", "--verbose"]) == 0
    verbose = capsys.readouterr().out
    assert brief.startswith("Ready to serve.\n")
    assert verbose.startswith("Ready to serve.\n")
    for detail in ("rms_norm_quant", "_allocate_kv_cache_buffer"):
        assert (detail in brief, detail in verbose) == (False, True)


@pytest.mark.parametrize(
    ("variable", "value", "kind", "remedy"),
    [
        ("VBP_BACKEND", "off", "errors", "Unset it"),
        ("VBP_BACKEND", "chip", "errors", "No backend is called"),
        ("VLLM_TARGET_DEVICE", "cpu", "errors", "Unset it"),
        ("VLLM_PLUGINS", "other", "errors", "Add it"),
        ("OMP_NUM_THREADS", "many", "errors", "Set a positive number"),
        ("OMP_NUM_THREADS", "4096", "warnings", "Unset OMP_NUM_THREADS"),
        ("VLLM_CPU_KVCACHE_SPACE", "4", "warnings", "--kv-cache-memory-bytes"),
    ],
)
def test_settings_that_get_in_the_way(doctor, variable, value, kind, remedy, monkeypatch):
    monkeypatch.delenv("VLLM_OMP_NUM_THREADS_SET_BY_VLLM", raising=False)
    monkeypatch.setenv(variable, value)
    report = doctor()
    assert any(remedy in message for message in report[kind])
    assert report["ready"] == (kind == "warnings")


def test_a_model_that_does_not_fit(doctor, llama, monkeypatch):
    monkeypatch.setattr(cgroups, "memory_limit", lambda: 1 << 30)
    assert "Give the server more memory" in doctor(llama[0])["errors"][0]


def test_models_that_cannot_be_served(doctor, llama, tmp_path):
    assert doctor(str(tmp_path))["errors"]
    assert "divisible" in doctor(llama[0], "--tensor-parallel-size", "3")["errors"][0]
    save_tiny(tmp_path, "llama")
    (tmp_path / "quantize_config.json").write_text('{"quant_mode": "WeightOnly", "bits": 3}')
    assert "3-bit int weights" in doctor(str(tmp_path))["errors"][0]
    for name in ("quantize_config.json", "model.safetensors"):
        (tmp_path / name).unlink()
    assert "holds no weights" in doctor(str(tmp_path))["errors"][0]
    AutoConfig.for_model("deepseek_v32", architectures=["DeepseekV32ForCausalLM"]).save_pretrained(
        tmp_path
    )
    assert "sparse attention" in doctor(str(tmp_path))["errors"][0]


def test_two_workers_with_dockers_default_shared_memory(doctor, llama, monkeypatch):
    real = shutil.disk_usage
    monkeypatch.setattr(shutil, "disk_usage", lambda path: real(path)._replace(free=64 << 20))
    assert doctor()["ready"]
    assert "--shm-size" in doctor("--pipeline-parallel-size", "2")["errors"][0]
    with pytest.raises(RefusalError, match=r"0\.06 GiB free.*--shm-size"):
        scores(llama[0], pipeline_parallel_size=2)
