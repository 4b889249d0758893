"""When the platform turns on."""

import os
import subprocess
import sys

import pytest
import vllm.platforms

from vllm_backend_errors import RefusalError
from vllm_backend_plugin.entry_points import detect_platform, register

OURS = "vllm_backend_plugin.engine.platform.HostPlatform"


@pytest.fixture(autouse=True)
def no_choice(monkeypatch):
    monkeypatch.delenv("VBP_BACKEND", raising=False)


@pytest.fixture
def vendor_platform(tmp_path, monkeypatch):
    (tmp_path / "chip_platform.py").write_text("def detect(): return 'chip.Platform'")
    info = tmp_path / "chip_platform-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: chip_platform\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[vllm.platform_plugins]\nchip = chip_platform:detect\n")
    monkeypatch.syspath_prepend(tmp_path)


def test_it_serves_where_vllm_finds_nothing_unless_turned_off(monkeypatch):
    assert vllm.platforms.resolve_current_platform_cls_qualname() == OURS
    monkeypatch.setenv("VBP_BACKEND", "off")
    assert "Unspecified" in vllm.platforms.resolve_current_platform_cls_qualname()


def test_it_leaves_a_gpu_to_vllm_unless_asked(monkeypatch):
    monkeypatch.setitem(vllm.platforms.builtin_platform_plugins, "cuda", lambda: "a.GpuPlatform")
    assert vllm.platforms.resolve_current_platform_cls_qualname() == "a.GpuPlatform"
    monkeypatch.setenv("VBP_BACKEND", "cpu")
    assert vllm.platforms.resolve_current_platform_cls_qualname() == OURS


@pytest.mark.usefixtures("vendor_platform")
def test_it_gives_way_to_another_plugin_that_vllm_may_load(monkeypatch):
    assert vllm.platforms.resolve_current_platform_cls_qualname() == "chip.Platform"
    monkeypatch.setenv("VLLM_PLUGINS", "vllm_backend")
    assert detect_platform() == OURS


def test_a_left_over_target_device_is_explained(monkeypatch):
    monkeypatch.setenv("VLLM_TARGET_DEVICE", "cpu")
    with pytest.raises(RefusalError, match=r"VLLM_TARGET_DEVICE=cpu.*Unset it"):
        register()


def test_importing_the_plugin_first_works_and_loads_no_worker():
    program = """
import sys, vllm_backend_plugin.engine.platform, vllm_backend_plugin.quantization
import vllm_backend_models
import vllm.model_executor.layers.quantization as quantization, vllm.platforms, vllm.plugins
vllm.plugins.load_general_plugins()
assert type(vllm.platforms.current_platform).__name__ == "HostPlatform"
assert "smoothquant" in quantization.QUANTIZATION_METHODS
assert not [name for name in sys.modules if name.startswith("vllm.v1.worker.cpu")]
"""
    environment = os.environ | {"VLLM_PLUGINS": "vllm_backend"}
    assert subprocess.run([sys.executable, "-c", program], env=environment).returncode == 0
