"""A whole decoder step on the Triton backend, from token ids to sampled tokens, on made-up weights.

It needs only torch, pluggy and Triton: PYTHONPATH=ops python benchmarks/triton_step.py
"""

import argparse
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from triton_ops import EPS, ROTATION, Pass, microseconds
from vllm_backend_ops import ops
from vllm_backend_ops.formats.floats import FloatWeight
from vllm_backend_ops.formats.int4 import GROUP, LEVELS, TABLES, Int4Weight
from vllm_backend_ops.formats.int8 import Int8Weight
from vllm_backend_ops.formats.weight import Weight, stack
from vllm_backend_ops.registry import Backend, select_backend

BLOCK_SIZE = 16


@dataclass(frozen=True)
class Shape:
    """A decoder's sizes, by default Llama 3.1 8B's. With experts, `inner` is that of each."""

    layers: int = 32
    width: int = 4096
    inner: int = 14336
    heads: int = 32
    kv_heads: int = 8
    head_size: int = 128
    vocabulary: int = 128256
    experts: int = 0
    top_k: int = 2


class Batch(NamedTuple):
    token_ids: Tensor
    positions: Tensor
    slots: Tensor
    block_table: Tensor
    query_starts: Tensor
    seq_lens: Tensor
    last_rows: Tensor


class TorchWeight(FloatWeight):
    """Multiplies with PyTorch's own kernels, which are the baseline."""

    format = ""

    def linear(self, x: Tensor, x_scales: Tensor | None, *addends: Tensor | None) -> Tensor:
        if (residual := addends[1]) is None:
            return functional.linear(x, self.values)
        return residual.addmm_(x, self.values.T)


def random_weight(kind: str, outputs: int, inputs: int) -> Weight:
    if kind in ("torch", "bfloat16"):
        values = torch.randn(outputs, inputs, dtype=torch.bfloat16) * inputs**-0.5
        return TorchWeight(values) if kind == "torch" else FloatWeight(values)
    int8 = partial(torch.randint, -128, 128, dtype=torch.int8)
    common = torch.full([outputs], inputs**-0.5 / 64), torch.rand(inputs) + 0.5, ROTATION
    if kind == "int8":
        return Int8Weight(int8([outputs, inputs]), *common)
    panels = int8([-(-outputs // 16), inputs // GROUP * 272])
    return Int4Weight(panels, *common, int8([TABLES * LEVELS]) >> 1, 0)


def size_of(weight: Weight) -> int:
    return sum(each.nbytes for each in vars(weight).values() if isinstance(each, Tensor))


def normed(x: Tensor, gain: Tensor, weight: Weight) -> Tensor:
    """A norm and a linear. As in the engine, the norm quantizes if the weight takes int8."""
    if weight.int8_input:
        return weight.linear(
            *ops.rms_norm_quant(x, gain, EPS, None, *weight.int8_input), None, None
        )
    return weight.linear(ops.rms_norm(x, gain, EPS), None, None, None)


class Layer:
    def __init__(self, shape: Shape, kind: str, blocks: int) -> None:
        self.shape, self.gain = shape, torch.rand(shape.width) + 0.5
        self.sections = [shape.head_size * n for n in (shape.heads, shape.kv_heads, shape.kv_heads)]
        self.qkv = random_weight(kind, sum(self.sections), shape.width)
        self.output = random_weight(kind, shape.width, self.sections[0])
        self.cache = torch.randn(blocks, shape.kv_heads, BLOCK_SIZE, 2 * shape.head_size).bfloat16()
        # PyTorch has no op for experts, so ours serves the baseline too.
        kind = "bfloat16" if shape.experts and kind == "torch" else kind
        gate_ups, downs = (
            [random_weight(kind, *sizes) for _ in range(shape.experts or 1)]
            for sizes in ((2 * shape.inner, shape.width), (shape.width, shape.inner))
        )
        self.gate_up, self.down = gate_ups[0], downs[0]
        mlp_bytes = size_of(self.gate_up) + size_of(self.down)
        if shape.experts:
            self.router = random_weight("bfloat16", shape.experts, shape.width)
            self.experts = self.gate_up.format, stack(gate_ups), self.down.format, stack(downs)
            mlp_bytes = shape.top_k * mlp_bytes + size_of(self.router)
        self.weight_bytes = size_of(self.qkv) + size_of(self.output) + mlp_bytes

    def __call__(self, x: Tensor, batch: Batch, cos_sin: Tensor) -> Tensor:
        query, key, value = normed(x, self.gain, self.qkv).split(self.sections, dim=1)
        written = self.cache, batch.slots, batch.positions, cos_sin
        query = ops.rotary_cache_write(query, key, value, *written)
        pages = batch.block_table, batch.query_starts, batch.seq_lens
        attended = ops.paged_attention(query, self.cache, *pages, self.shape.head_size**-0.5)
        x = self.output.linear(attended, None, None, x)
        if self.shape.experts:
            y = ops.rms_norm(x, self.gain, EPS)
            chosen = ops.route(self.router.linear(y, None, None, None), self.shape.top_k, True)
            return ops.stacked_experts(y, *chosen, *self.experts, "silu", residual=x)
        y = normed(x, self.gain, self.gate_up)
        if self.down.int8_input:
            quantized = ops.gated_activation_quant(y, "silu", *self.down.int8_input)
            return self.down.linear(*quantized, None, x)
        return self.down.linear(ops.gated_activation(y, "silu"), None, None, x)


class Decoder:
    """A Llama in one weight format, with a cache of `context` tokens for each request."""

    def __init__(self, shape: Shape, kind: str, device: Any, requests: int, context: int) -> None:
        self.shape, self.context, self.device = shape, context, device
        # The engine's activations are float32.
        self.dtype = torch.bfloat16 if kind == "torch" else torch.float32
        blocks = requests * -(-context // BLOCK_SIZE)
        with torch.device(device):
            self.layers = [Layer(shape, kind, blocks) for _ in range(shape.layers)]
            self.head = random_weight(kind, shape.vocabulary, shape.width)
            self.block_table = torch.randperm(blocks).int().view(requests, -1)
            angles = torch.arange(context).outer(1e4 ** -torch.linspace(0, 1, shape.head_size // 2))
            self.cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1)
            self.temperatures, self.seeds = torch.ones(requests), torch.arange(requests)

    def batch(self, requests: int, tokens: int) -> Batch:
        """Each request's last `tokens` tokens."""
        with torch.device(self.device):
            positions = torch.arange(self.context - tokens, self.context)
            table, starts = self.block_table[:requests], tokens * torch.arange(requests + 1).int()
            slots = table[:, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
            token_ids = torch.arange(requests * tokens).int() * 7 % self.shape.vocabulary
            lengths = torch.full([requests], self.context).int()
        each_token = token_ids, positions.repeat(requests), slots.flatten()
        return Batch(*each_token, table, starts, lengths, starts[1:] - 1)

    def step(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns each request's next token, and the logits that it was drawn from."""
        if isinstance(self.head, FloatWeight):
            x = ops.embedding(batch.token_ids, self.head.values).to(self.dtype)
        else:
            x = self.head.rows(batch.token_ids, self.dtype)
        for layer in self.layers:
            x = layer(x, batch, self.cos_sin)
        x = ops.embedding(batch.last_rows, x).to(self.dtype)
        logits, rows = normed(x, self.layers[0].gain, self.head).float(), len(x)
        draws = self.temperatures[:rows], self.seeds[:rows], batch.seq_lens.long()
        return ops.sample(logits, *draws), logits

    def decode_bytes(self) -> int:
        """What one request's decode step must read: the weights that it uses, and its cache."""
        cache = self.layers[0].cache[0, :, 0].nbytes * self.context
        return size_of(self.head) + sum(layer.weight_bytes + cache for layer in self.layers)


def as_pass(backend: Backend, decoder: Decoder, tokens: int) -> Pass:
    """One request's step, as a graph where the backend has them."""
    step = partial(decoder.step, decoder.batch(1, tokens))
    if not step()[1].isfinite().all():
        raise SystemExit("The logits are not finite.")
    if (recorder := backend.new_recorder()) is None:
        return step
    return recorder.record(step).replay


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for field in fields(Shape):
        parser.add_argument(f"--{field.name.replace('_', '-')}", type=int, default=field.default)
    parser.add_argument("--context", type=int, default=2048, help="the tokens of the prompt")
    parser.add_argument("--copy-mib", type=int, default=1024, help="for the memory's rate")
    parser.add_argument("--seconds", type=float, default=0.3, help="the length of one timing")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args(arguments)
    shape = Shape(*(getattr(args, field.name) for field in fields(Shape)))
    backend, kinds = select_backend("triton"), ("torch", "bfloat16", "int8", "int4")
    device = backend.device.type
    name = torch.cuda.get_device_name() if device == "cuda" else backend.device.description
    print(f"{name}, torch {torch.__version__}. {shape}, {args.context} tokens.")

    decoders = [Decoder(shape, kind, device, 1, args.context) for kind in kinds]
    passes = [as_pass(backend, each, tokens) for tokens in (args.context, 1) for each in decoders]
    source, target = torch.zeros(2, args.copy_mib << 18, device=device)
    passes.append(partial(target.copy_, source))
    *times, copy = microseconds(passes, args.seconds, args.rounds)
    prefills, decodes, rate = times[: len(kinds)], times[len(kinds) :], 2 * source.nbytes / copy
    print(f"A copy reads and writes {rate / 1e3:.0f} GB/s, which counts as the memory's rate.\n")
    print(
        "| Weights | Prefill, ms | Over the faster bfloat16 | Decode, ms | Of the memory's rate |"
    )
    print("|---" * 5 + "|")
    for kind, decoder, prefill, decode in zip(kinds, decoders, prefills, decodes, strict=True):
        label = "bfloat16, PyTorch's linears" if kind == "torch" else kind
        speed_up, share = min(prefills[:2]) / prefill, decoder.decode_bytes() / decode / rate
        print(
            f"| {label} | {prefill / 1e3:.2f} | {speed_up:.2f} | {decode / 1e3:.3f} | {share:.0%} |"
        )


if __name__ == "__main__":
    main()
