"""The memory through which one host's ranks sum. It has a name only while they open it."""

import mmap
import os
from contextlib import ExitStack
from pathlib import Path
from tempfile import NamedTemporaryFile

import torch
from torch import Tensor, distributed
from torch.distributed import ProcessGroup

from vllm_backend_ops.contracts.ranks import TURN_WIDTH

CAPACITY = 1 << 18
"""The floats of one term. Larger tensors go in several turns, and so stay in the cache."""


def map_exchange(group: ProcessGroup) -> tuple[Tensor, Tensor]:
    """Returns the `terms` and `turns` of `sum_ranks`. Every rank must call it."""
    rank, ranks, own_bytes = group.rank(), group.size(), 2 * CAPACITY * 4
    turn_bytes = ranks * TURN_WIDTH * 4
    with ExitStack() as stack:
        names = [""]
        if rank == 0:
            created = stack.enter_context(NamedTemporaryFile(dir="/dev/shm", prefix="vbp-"))
            os.posix_fallocate(created.fileno(), ranks * own_bytes, turn_bytes)
            names = [created.name]
        distributed.broadcast_object_list(names, group=group, group_src=0)
        file = stack.enter_context(Path(names[0]).open("r+b"))
        # This puts a rank's terms on its own NUMA node, and a full /dev/shm is no SIGBUS later.
        os.posix_fallocate(file.fileno(), rank * own_bytes, own_bytes)
        memory = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)
        distributed.barrier(group)
    terms, turns = memory.split([ranks * own_bytes, turn_bytes])
    return terms.view(torch.float32).view(ranks, 2, -1), turns.view(torch.int32).view(ranks, -1)
