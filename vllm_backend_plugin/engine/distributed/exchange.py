"""The shared memory for one host's all-reduce. Its file is removed once all ranks have it open."""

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
"""How many floats a rank sends at once. Larger tensors take several turns, and stay in cache."""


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
