"""The simulated chip must catch what a real one would, or the engine's tests show nothing."""

import pytest
import torch

from simulated_chip import core, memory
from vllm_backend_ops import conformance


def test_the_host_cannot_read_it_or_mix_with_it():
    x = torch.ones(3, device="sim")
    with pytest.raises(TypeError, match="sim"):
        x.numpy()
    with pytest.raises(RuntimeError, match=r"devices|both the host and the chip"):
        x + torch.ones(3)
    assert x.data_ptr() >> 57  # No process has such an address.


def test_its_memory_has_a_limit_and_comes_back():
    free = memory.free_bytes()
    x = torch.empty(1000, dtype=torch.uint8, device="sim")[10:]
    assert memory.free_bytes() == free - 1000
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(free, dtype=torch.uint8, device="sim")
    del x
    assert memory.free_bytes() == free


def test_it_counts_copies_and_waits():
    core.traffic.clear()
    x = torch.arange(4).to("sim", non_blocking=True) * 2
    assert core.traffic == {"uploads": 1}
    assert (x.tolist(), int(x[1])) == ([0, 2, 4, 6], 2)
    assert core.traffic == {"uploads": 1, "downloads": 2, "waits": 2}
    assert len(x[x > 2]) == 2  # The host must learn its size.
    assert core.traffic["waits"] > 2


def test_a_graph_replays_on_new_values_unless_it_needs_the_host():
    x, outputs = torch.ones(2, device="sim"), []
    graph = core.Recorder().record(lambda: outputs.append((x + 1).sum()))
    x.fill_(3)
    graph.replay()
    assert (graph.obstacle, float(outputs[0])) == (None, 8)
    assert core.Recorder().record(x.tolist).obstacle


@pytest.mark.slow
@pytest.mark.parametrize("op", conformance.OP_NAMES)
def test_its_kernels_conform(op):
    result = conformance.check("sim", op, cases=6)
    assert result.status != "fail", result.failure
