"""The Triton backend's recorder, on CUDA's graphs, or in the interpreter on a stand-in for them."""

from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import _disable_current_modes

from support.triton_backend import on_triton  # noqa: F401
from vllm_backend_ops import ops
from vllm_backend_ops.backends import triton as triton_backend
from vllm_backend_ops.backends.triton import graphs, launching
from vllm_backend_ops.pauses import between_kernels

if reason := triton_backend.backend_unavailable_reason():
    pytest.skip(reason, allow_module_level=True)

DEVICE = triton_backend.backend_device().type
pytestmark = pytest.mark.skipif(DEVICE not in ("cpu", "cuda"), reason="Graphs need CUDA.")


class DeferredLaunches:
    """As a CUDA capture does, it puts kernels off, and refuses to wait for them."""

    device_type = "cpu"

    def __init__(self):
        self.captured, self._launch = None, launching.launch

    def launch(self, *args, **kwargs):
        if self.captured is not None:
            self.captured.append(partial(self._launch, *args, **kwargs))
        else:
            self._launch(*args, **kwargs)

    def wait(self):
        if self.captured is not None:
            raise RuntimeError("operation not permitted when stream is capturing")

    def begin(self):
        assert self.captured is None
        self.captured = []

    def end(self):
        launches, self.captured = self.captured, None

        def replay():
            with _disable_current_modes():
                for launch in launches:
                    launch()

        return replay

    def abandon(self):
        self.captured = None


@pytest.fixture(autouse=True, params=[False, True], ids=["", "inference mode"])
def mode(request):
    with torch.inference_mode(request.param):
        yield


@pytest.fixture
def recorder_and_wait(monkeypatch):
    recorder = triton_backend.backend_recorder()
    if DEVICE == "cuda":
        return recorder, lambda: torch.cuda.current_stream().synchronize()
    assert recorder is None
    capture = DeferredLaunches()
    monkeypatch.setattr(launching, "launch", capture.launch)
    return graphs.Recorder(capture), capture.wait


@pytest.fixture
def recorder(recorder_and_wait):
    return recorder_and_wait[0]


class Halving:
    """A step that halves its state in place, before and after some other work."""

    def __init__(self, work=lambda _: None):
        self.state, self.results = torch.full((1, 4), 64.0, device=DEVICE), []
        self._work, self._two = work, torch.full((1,), 2.0, device=DEVICE)

    def __call__(self):
        ops.apply_temperature(self.state, self._two)
        copy = ops.scaled_add(self.state, 1.0)
        self._work(copy)
        ops.apply_temperature(self.state, self._two)
        self.results.append(ops.scaled_add(copy, 1.0, self.state))

    def seen(self):
        (result,) = self.results
        return self.state[0, 0].item(), result[0, 0].item()


def test_a_recording_is_one_run_and_so_is_a_replay(recorder):
    graph = recorder.record(step := Halving())
    assert (graph.obstacle, step.seen()) == (None, (16, 32 + 16))
    graph.replay()
    assert step.seen() == (4, 8 + 4)


def test_a_pause_comes_between_its_kernels_once_a_run(recorder):
    seen = []

    def triple(x):
        seen.append(x[0, 0].item())
        x.copy_(ops.scaled_add(x, 3.0))

    graph = recorder.record(step := Halving(partial(between_kernels, triple)))
    assert (graph.obstacle, step.seen()) == (None, (16, 3 * 32 + 16))
    graph.replay()
    assert (seen, step.seen()) == ([32, 8], (4, 3 * 8 + 4))


READS = {
    "item": lambda x: x[0, 0].item(),
    "nonzero": lambda x: 8 * len(x.nonzero()),
    # The stand-in puts off no torch op, so the mask must not be computed from x.
    "a mask": lambda x: x[x.new_ones(x.shape, dtype=torch.bool)].mean().item(),
}
if DEVICE == "cuda":
    READS |= {"tolist": lambda x: x.tolist()[0][0], "the host": lambda _: torch.ones(32).sum()}


@pytest.mark.parametrize("read", READS)
def test_a_read_is_an_obstacle_after_which_the_run_goes_on(read, recorder):
    seen = []

    def work(x):
        between_kernels(lambda _: seen.append("before"), x)
        seen.append(READS[read](x))
        between_kernels(lambda _: seen.append("after"), x)

    graph = recorder.record(step := Halving(work))
    assert (seen, step.seen()) == (["before", 32, "after"], (16, 32 + 16))
    assert graph.obstacle.startswith("aten.")
    with pytest.raises(RuntimeError, match="cannot be replayed"):
        graph.replay()


def test_a_capture_that_fails_is_an_obstacle_and_spoils_no_other(recorder_and_wait):
    recorder, wait = recorder_and_wait
    earlier = recorder.record(first := Halving())

    def work(x):
        between_kernels(lambda each: each.mul_(3), x)
        wait()

    assert "cannot capture" in recorder.record(step := Halving(work)).obstacle
    assert step.seen() == (16, 3 * 32 + 16)
    assert recorder.record(later := Halving()).obstacle is None
    assert later.seen() == (16, 32 + 16)
    earlier.replay()
    assert first.seen() == (4, 8 + 4)


@pytest.mark.parametrize("error", [ValueError, RuntimeError])
def test_the_functions_own_error_is_raised(error, recorder):
    def fail(_):
        raise error("its own")

    with pytest.raises(error, match="its own"):
        recorder.record(Halving(fail))
    assert recorder.record(Halving()).obstacle is None


def test_a_graph_keeps_its_inputs_and_not_what_it_made(recorder):
    x = torch.ones(1, 4, device=DEVICE)
    graph = recorder.record(lambda: ops.scaled_add(ops.scaled_add(x, 2.0), 2.0))
    assert {each.data_ptr() for each in graph.inputs} == {x.data_ptr()}
