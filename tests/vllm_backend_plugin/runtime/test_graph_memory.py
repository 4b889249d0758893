"""What graph mode holds on to, as a server meets more and more batch sizes."""

from functools import partial, reduce
from gc import collect, get_objects

import pytest
import torch

from vllm_backend_models.batch import Batch, Pages
from vllm_backend_ops import ops
from vllm_backend_ops.backends.cpu.graphs import Recorder
from vllm_backend_plugin.runtime.graphs import Graphs

pytestmark = pytest.mark.usefixtures("cpu_backend")

LAYERS, WIDTH, SIZES = 8, 256, range(1, 33)


def live_tensors():
    collect()
    return {id(each): each for each in get_objects() if type(each) is torch.Tensor}


def bytes_held_after_decoding(terms):
    """Runs each batch size twice, and checks the results against the eager ones."""
    weight, embeds = torch.randn(WIDTH, WIDTH) / 16, torch.randn(SIZES[-1], WIDTH)
    indices = torch.zeros(SIZES[-1], dtype=torch.int32)

    def forward(x):
        for _ in range(LAYERS):
            share = ops.linear(ops.rms_norm(x, None, 1e-5, None), weight)
            x = reduce(torch.add, [share] * terms)  # With several terms, torch itself works.
        return x

    def decode(size):
        rows = indices[:size]
        batch = Batch(None, rows, None, embeds[:size], {"layer": Pages(rows, rows, rows, rows, 1)})
        step = partial(forward, batch.embeddings)
        assert torch.equal(graphs.run(size, batch, step), step())

    graphs, before = Graphs(Recorder()), live_tensors()
    for size in (*SIZES, *SIZES):
        decode(size)
    storages = (each.untyped_storage() for key, each in live_tensors().items() if key not in before)
    sizes = {storage.data_ptr(): storage.nbytes() for storage in storages}
    return sum(sizes.values()) - sum(sizes.get(t.data_ptr(), 0) for t in (weight, embeds))


def test_steps_that_cannot_be_replayed_hold_no_memory():
    assert bytes_held_after_decoding(terms=3) == 0


def test_replayable_steps_share_their_memory():
    """A step has three buffers at a time, and their sizes double up to that of the largest."""
    assert 0 < bytes_held_after_decoding(terms=1) <= 2 * 3 * SIZES[-1] * WIDTH * 4
