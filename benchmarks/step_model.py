"""A model of a step's time, for a Llama that is split among workers."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

from work import Work

CHUNK_TOKENS = 128
"""The benchmark gives every server this step size."""


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    kv_width: int
    mlp_width: int
    vocabulary: int
    weight_bytes: int

    @classmethod
    def of(cls, config: Any, weight_bytes: int) -> Self:
        sizes = config.hidden_size, config.head_dim * config.num_key_value_heads
        rest = config.intermediate_size, config.vocab_size, weight_bytes
        return cls(config.num_hidden_layers, *sizes, *rest)


@dataclass(frozen=True)
class Split:
    ranks: int = 1
    stages: int = 1
    replicas: int = 1
    apart: bool = False
    """Each worker is on a host of its own."""

    @property
    def workers(self) -> int:
        return self.ranks * self.stages * self.replicas


@dataclass(frozen=True)
class Machine:
    """The rates are those of one worker's cores, as the kernels reach them."""

    read_rate: float
    multiply_rate: float
    network_latency: float
    """The seconds that one exchange through gloo takes."""
    network_rate: float = 1e9
    memory_latency: float = 10e-6
    memory_rate: float = 10e9
    step_seconds: float = 2.5e-3
    """What vLLM's Python takes in a step. It takes half as much again with several workers."""
    request_seconds: float = 0.1e-3
    layer_seconds: float = 20e-6
    """What the threads of a worker lose in a layer, as they wait for each other."""

    def shared(self, workers: int) -> Self:
        rates = self.read_rate / workers, self.multiply_rate / workers
        return replace(self, read_rate=rates[0], multiply_rate=rates[1])


def stage_seconds(
    shape: Shape, split: Split, machine: Machine, requests: float, queries: int, context: float
) -> float:
    """One stage's part of a step, in which each request has `queries` tokens."""
    tokens, share = requests * queries, 1 / (split.ranks * split.stages)
    body = shape.layers * shape.width * (2 * (shape.width + shape.kv_width) + 3 * shape.mlp_width)
    head, keys = shape.width * shape.vocabulary, requests * context * shape.layers
    read = (body + head) * shape.weight_bytes + 4 * keys * shape.kv_width
    products = tokens * body + requests * head
    # Attention is in float32, whose products take four times as long as int8's.
    products += 2 * queries * keys * shape.width * (4 if shape.weight_bytes == 1 else 1)
    # Reading and multiplying overlap, but not wholly.
    kernels = share * math.hypot(read / machine.read_rate, products / machine.multiply_rate)

    def exchange(floats: float) -> float:
        if split.apart:
            return machine.network_latency + 4 * floats / machine.network_rate
        return machine.memory_latency + 4 * floats / machine.memory_rate

    layers, others = shape.layers / split.stages, split.ranks - 1
    sums = (2 * layers + 1) * exchange(others * tokens * shape.width)
    logits = exchange(others * requests * shape.vocabulary / split.ranks)
    python = machine.step_seconds * (1.5 if split.ranks * split.stages > 1 else 1)
    python += requests * machine.request_seconds
    return kernels + python + layers * machine.layer_seconds + bool(others) * (sums + logits)


def rate(work: Work, shape: Shape, split: Split, machine: Machine) -> float:
    """Returns the work's tokens a second."""
    requests = max(work.requests / split.replicas, 1)
    chunks = math.ceil(requests * work.prompt / CHUNK_TOKENS)
    chunk = stage_seconds(shape, split, machine, 1, CHUNK_TOKENS, work.prompt / 2)
    batch = max(requests / split.stages, 1)
    step = stage_seconds(shape, split, machine, batch, 1, work.prompt + work.output / 2)
    prefill = (chunks + split.stages - 1) * chunk if chunks else 0
    return work.tokens / (prefill + work.output * split.stages * step)


def fitted(machine: Machine, field: str, error: Callable[[Machine], float]) -> Machine:
    """Returns the machine with the value of one field for which `error` is least in size."""
    values = (getattr(machine, field) * 1.005**power for power in range(-900, 900))
    machines = (replace(machine, **{field: value}) for value in values)
    return min(machines, key=lambda each: abs(error(each)))
