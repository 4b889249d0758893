"""Recording and replaying the `cpu` backend's kernels."""

import weakref
from gc import collect

import pytest
import torch

from support.op_calls import CALLED_OPS, valid_calls
from vllm_backend_ops import ops
from vllm_backend_ops.backends.cpu.graphs import Recorder
from vllm_backend_ops.pauses import between_kernels

pytestmark = pytest.mark.usefixtures("cpu_backend")


def record(function, recorder=None):
    results = []
    graph = (recorder or Recorder()).record(lambda: results.append(function()))
    return graph, results[0]


@pytest.mark.parametrize("name", CALLED_OPS)
def test_a_replay_computes_on_the_inputs_as_they_are_now(name):
    op, arguments = getattr(ops, name), valid_calls()[name]
    graph, replayed = record(lambda: op(**arguments))
    for key, value in valid_calls()[name].items():
        if isinstance(value, torch.Tensor):
            arguments[key].copy_(value)
    copies = {k: v.clone() if isinstance(v, torch.Tensor) else v for k, v in arguments.items()}

    graph.replay()

    torch.testing.assert_close(replayed, op(**copies), rtol=0, atol=0)
    for key, value in copies.items():
        assert not isinstance(value, torch.Tensor) or torch.equal(arguments[key], value)


def test_a_graph_keeps_its_memory_and_uses_it_again():
    x, weight = torch.randn(4, 256), torch.randn(256, 256) / 16

    def chain(weight):
        y = x
        for _ in range(50):
            y = ops.rms_norm(ops.linear(y, weight), None, 1e-5, None)[:, :256]
        return y

    expected, copies = chain(weight), [weight.clone()]
    graph, replayed = record(lambda: chain(copies.pop()))
    collect()
    litter = [torch.full_like(weight, torch.nan) for _ in range(8)]
    replayed.zero_()
    graph.replay()
    assert torch.equal(replayed, expected), litter
    assert sum(tensor.dtype == torch.uint8 for tensor in graph.memory) == 3


@pytest.mark.parametrize(
    ("work", "obstacle"),
    [
        (lambda y: y + 1, "add"),
        (lambda y: y.double(), "to"),
        (lambda y: y.T.contiguous(), "clone|contiguous"),
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_work_that_torch_does_is_not_lost_in_silence(work, obstacle, mode):
    x = torch.randn(3, 8)
    with mode():
        graph, result = record(lambda: work(ops.linear(x, x)))
    assert torch.equal(result, work(ops.linear(x, x)))
    with pytest.raises(RuntimeError, match=f"cannot be replayed, because it needs .*({obstacle})"):
        graph.replay()


def test_a_recording_that_cannot_be_replayed_holds_none_of_what_torch_computed():
    x, sums = torch.randn(8, 8), []

    def chain():
        y = x
        for _ in range(5):
            y = ops.linear(y, x) + 1
            sums.append(weakref.ref(y.untyped_storage()))
            assert sum(each() is not None for each in sums) == 1

    graph, _ = record(chain)
    assert graph.obstacle
    assert [each() for each in sums] == [None] * 5
    assert not graph.memory


@pytest.mark.parametrize(
    ("name", "index"),
    [
        ("embedding", "token_ids"),
        ("int4_embedding", "token_ids"),
        ("int8_embedding", "token_ids"),
        ("rotary_cache_write", "slots"),
        ("rotary_cache_write", "positions"),
        ("paged_attention", "block_table"),
        ("paged_attention", "seq_lens"),
    ],
)
def test_a_replay_checks_indices_again(name, index):
    arguments = valid_calls()[name]
    graph, _ = record(lambda: getattr(ops, name)(**arguments))
    arguments[index] += 10_000
    with pytest.raises(ValueError, match=index):
        graph.replay()


def test_a_graph_is_replayed_in_pieces_around_other_work():
    x, weight, seen = torch.randn(4, 64), torch.randn(64, 64) / 8, []

    def work(y, out):
        seen.append(len(y))
        out.copy_(ops.scaled_add(y.flip(0), 0.5))

    def chain():
        y = x
        for _ in range(20):
            between_kernels(work, ops.linear(y, weight), y := y.new_empty(y.shape))
        return ops.scaled_add(y, 2.0)

    graph, replayed = record(chain)
    x.normal_()
    graph.replay()
    assert seen == [4] * 40
    assert torch.equal(replayed, chain())
    assert sum(tensor.dtype == torch.uint8 for tensor in graph.memory) <= 3
