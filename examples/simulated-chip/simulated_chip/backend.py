"""The chip's whole backend: kernels, graphs, memory and collectives."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from simulated_chip import core, device, kernels, memory
from vllm_backend_ops import Device, Memory, hookimpl


@hookimpl
def backend_unavailable_reason() -> str | None:
    # A real backend would look for its chip here.
    return None if os.environ.get("VBP_BACKEND") == "sim" else "set VBP_BACKEND=sim."


@hookimpl
def backend_device() -> Device:
    return Device("a simulated chip", type=device.register(), batch_invariant=True)


@hookimpl
def backend_ops() -> dict[str, Callable[..., Any]]:
    return kernels.kernels()


@hookimpl
def backend_memory(index: int) -> Memory:
    return Memory(memory.free_bytes(), memory.TOTAL_BYTES)


@hookimpl
def backend_recorder() -> core.Recorder:
    return core.Recorder()


@dataclass
class Link:
    """Stands for the wires between the chips."""

    group: Any

    def all_gather(self, x: Tensor) -> Tensor:
        return core.run(self._exchange, x)

    def _exchange(self, x: Tensor) -> Tensor:
        terms = [torch.empty_like(x) for _ in range(self.group.size())]
        self.group.allgather([terms], [x]).wait()
        return torch.stack(terms)


@hookimpl
def backend_collectives(group: Any) -> Link:
    return Link(group)
