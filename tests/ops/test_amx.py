"""The tiles against VNNI: on AMX where the CPU has it, and else on the model of it."""

import pytest
import torch

from vllm_backend_ops import _native, ops
from vllm_backend_ops.backends.cpu import amx
from vllm_backend_ops.registry import select_backend

pytestmark = pytest.mark.skipif(
    "amx" not in _native.supported_isas(), reason="it needs AMX, or a build with VBP_EMULATE=ON"
)


@pytest.fixture
def use(monkeypatch):
    def select(isa):
        monkeypatch.setenv("VBP_ISA", isa)
        return select_backend("cpu")

    amx.checked_amx.cache_clear()
    yield select
    amx.checked_amx.cache_clear()
    monkeypatch.undo()
    select_backend()


def int8(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


@pytest.mark.parametrize("tokens", [13, 16, 17, 32, 33, 150])
@pytest.mark.parametrize(("outputs", "inputs"), [(5, 3), (16, 64), (33, 130), (80, 256)])
def test_the_same_bits_as_vnni_in_8_and_in_4_bits(tokens, outputs, inputs, use):
    x, weight, scales = (
        (int8(tokens, inputs), torch.rand(tokens)),
        int8(outputs, inputs),
        torch.rand(outputs),
    )
    codes, tables = int8(-(-outputs // 16), -(-inputs // 32) * 272), int8(4096) // 3
    addends = {"bias": torch.randn(outputs), "residual": torch.randn(tokens, outputs)}

    def products(isa):
        assert use(isa).device.description == isa
        return (
            ops.int8_linear(*x, ops.pack_int8_weight(weight), scales, **addends),
            ops.int4_linear(*x, codes, scales, tables=tables, **addends),
        )

    assert all(map(torch.equal, products("amx"), products("avx512-vnni")))


def test_tiles_that_differ_are_turned_off_with_a_warning(use, monkeypatch):
    product = amx._test_product
    monkeypatch.setattr(amx, "_test_product", lambda isa: product(isa) + (isa == "amx"))
    with pytest.warns(UserWarning, match="AMX is turned off"):
        assert use("amx").device.description == "avx512-vnni"
