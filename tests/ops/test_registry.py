"""Backends, installed as real distributions on the import path."""

import sys

import pytest
import torch

from vllm_backend_ops import BackendError, ops
from vllm_backend_ops.registry import load_backend, select_backend

VENDOR = """
from vllm_backend_ops import Device, hookimpl

def linear(x, weight, bias=None, residual=None):
    return "the vendor's linear"

@hookimpl
def backend_device():
    return Device("a test chip")

@hookimpl
def backend_ops():
    return {"linear": linear}
"""
UNAVAILABLE = VENDOR + '@hookimpl\ndef backend_unavailable_reason(): return "no chip was found"'


@pytest.fixture
def install(tmp_path, monkeypatch):
    modules = []

    def install(name, source):
        module = f"vendor{len(modules)}"
        modules.append(module)
        (tmp_path / f"{module}.py").write_text(source)
        info = tmp_path / f"{module}-1.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Name: {module}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[vllm_backend.backends]\n{name} = {module}\n")
        monkeypatch.syspath_prepend(tmp_path)

    yield install
    monkeypatch.undo()
    for module in modules:
        sys.modules.pop(module, None)
    select_backend()


def test_a_vendor_serves_its_ops_and_the_reference_the_rest(install):
    install("chip", VENDOR)
    table = select_backend("auto").table().splitlines()
    assert ops.linear(torch.ones(1, 1), torch.ones(1, 1)) == "the vendor's linear"
    assert ops.rms_norm.kernel is ops.rms_norm.reference
    assert table[0] == "chip (a test chip): linear"
    assert table[1].startswith("reference (PyTorch): activation, activation_quant, ")


def test_an_unavailable_vendor_is_passed_over_unless_asked_for(install):
    install("chip", UNAVAILABLE)
    assert load_backend("auto").name == "cpu"
    with pytest.raises(BackendError, match="'chip' cannot run here: no chip was found"):
        load_backend("chip")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import missing_driver", "failed to load: No module named 'missing_driver'"),
        (VENDOR.replace("bias=None, ", ""), r"defines linear\(x, weight, residual=None\), but"),
        (VENDOR.replace('"linear"', '"linaer"'), "offers 'linaer', which is no op"),
        (VENDOR.replace("backend_ops()", "backend_opps()"), "backend_opps"),
        (VENDOR.replace("@hookimpl", "", 1), "must implement backend_device"),
        (VENDOR.replace('"linear": linear', '"pack_int8_weight": lambda weight: 0'), "must offer"),
        (VENDOR.replace('return {"linear": linear}', "import late"), "No module named 'late'"),
    ],
    ids=[
        "import",
        "signature",
        "op name",
        "hook name",
        "missing hook",
        "packing alone",
        "in a hook",
    ],
)
def test_a_broken_backend_is_named(install, source, message):
    install("chip", source)
    with pytest.raises(BackendError, match=f"Backend 'chip' .*{message}"):
        load_backend("chip")


@pytest.mark.parametrize(("name", "message"), [("chip", "Two backends"), ("other", "Several")])
def test_clashing_backends(install, name, message):
    install("chip", VENDOR)
    install(name, VENDOR)
    with pytest.raises(BackendError, match=f"{message}.*chip"):
        load_backend("auto")


def test_an_unknown_backend_lists_the_known_ones():
    with pytest.raises(BackendError, match=r"'gpu'.*cpu, reference"):
        load_backend("gpu")


def test_an_instruction_set_that_the_cpu_lacks_is_not_replaced(monkeypatch):
    monkeypatch.setenv("VBP_ISA", "altivec")
    with pytest.raises(BackendError, match=r"VBP_ISA is 'altivec'.*one of .*portable"):
        load_backend("auto")
