"""The Triton backend's int8 blocks on a GPU, against PyTorch in bfloat16.

It needs only torch, pluggy and Triton: PYTHONPATH=ops python benchmarks/triton_ops.py
"""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
import triton
from torch import Tensor
from torch.nn import functional

from vllm_backend_ops.backends.triton.linear import int8_linear
from vllm_backend_ops.backends.triton.rows import (
    gated_activation,
    gated_activation_quant,
    rms_norm,
    rms_norm_quant,
)

EPS, ROTATION = 1e-5, 64
# A model's weights do not stay in the L2 cache, so a pass goes through this many bytes of layers.
PASS_BYTES = 1 << 28
LINEARS = "4096x4096", "4096x6144", "4096x28672", "14336x4096", "2048x2048"
MLPS = "4096x14336", "2048x8192"

Pass = Callable[[], object]
Form = Callable[["Block", Tensor], Tensor]


class Linear:
    """One random weight, in bfloat16 and in int8."""

    def __init__(self, inputs: int, outputs: int) -> None:
        weight = torch.randn(outputs, inputs) * inputs**-0.5
        self.floats, self.scales = weight.bfloat16(), weight.abs().amax(dim=1) / 127
        self.values = (weight / self.scales[:, None]).round().to(torch.int8)
        self.smooth = torch.rand(inputs) + 0.5

    def int8(self, x: Tensor, x_scales: Tensor) -> Tensor:
        return int8_linear(x, x_scales, self.values, self.scales, out_dtype=torch.bfloat16)


class Block:
    """A norm and a linear, and in a gated MLP also the activation and a second linear."""

    def __init__(self, width: int, outputs: int, mlp: bool) -> None:
        self.gain = (torch.rand(width) + 0.5).bfloat16()
        self.first = Linear(width, outputs * (1 + mlp))
        self.down = Linear(outputs, width) if mlp else None

    def pytorch(self, x: Tensor) -> Tensor:
        x = functional.rms_norm(x, self.gain.shape, self.gain, EPS)
        x = functional.linear(x, self.first.floats)
        if self.down is None:
            return x
        gate, up = x.chunk(2, dim=1)
        return functional.linear(functional.silu(gate) * up, self.down.floats)

    def fused(self, x: Tensor) -> Tensor:
        """Runs PyTorch's linears between our norm and activation, as an engine would fuse them."""
        x = functional.linear(rms_norm(x, self.gain, EPS), self.first.floats)
        if self.down is None:
            return x
        return functional.linear(gated_activation(x, "silu"), self.down.floats)

    def int8(self, x: Tensor) -> Tensor:
        x = self.first.int8(*rms_norm_quant(x, self.gain, EPS, None, self.first.smooth, ROTATION))
        if self.down is None:
            return x
        return self.down.int8(*gated_activation_quant(x, "silu", self.down.smooth, ROTATION))


def run_layers(form: Form, layers: Sequence[Block], x: Sequence[Tensor]) -> None:
    for layer, rows in zip(layers, x, strict=True):
        form(layer, rows)


def captured(run: Pass) -> Pass:
    run()  # Compiling cannot be captured.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return graph.replay


def synchronize() -> None:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()


def microseconds(passes: Sequence[Pass], seconds: float, count: int = 5) -> list[float]:
    """Gives each pass's median over the rounds. They take turns, since a card's clock drifts."""

    def timed(run: Pass, repeats: int) -> float:
        synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            run()
        synchronize()
        return (time.perf_counter() - start) / repeats

    repeats = [max(2, round(seconds / min(timed(run, 1), timed(run, 1)))) for run in passes]
    rounds = [[timed(*each) for each in zip(passes, repeats, strict=True)] for _ in range(count)]
    return [1e6 * statistics.median(times) for times in zip(*rounds, strict=True)]


def report(shape: str, mlp: bool, token_counts: Sequence[int], seconds: float) -> None:
    width, outputs = map(int, shape.split("x"))
    count = max(2, PASS_BYTES // (width * outputs * (3 if mlp else 1)))
    with torch.device("cuda"):
        layers = [Block(width, outputs, mlp) for _ in range(count)]
    for tokens in token_counts:
        x = torch.randn(count, tokens, width, dtype=torch.bfloat16, device="cuda").unbind()
        eager = [
            partial(run_layers, f, layers, x) for f in (Block.pytorch, Block.fused, Block.int8)
        ]
        times = [each / count for each in microseconds([*map(captured, eager), *eager], seconds)]
        cells = [f"{'MLP' if mlp else 'Linear'} {shape}", str(tokens)]
        for pytorch, fused, int8 in (times[:3], times[3:]):
            cells += [f"{each:.1f}" for each in (pytorch, fused, int8)]
            cells.append(f"{min(pytorch, fused) / int8:.2f}")
        print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--linears", nargs="*", default=LINEARS, metavar="INPUTSxOUTPUTS")
    parser.add_argument("--mlps", nargs="*", default=MLPS, metavar="WIDTHxINTERMEDIATE")
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 64, 256, 2048, 8192])
    parser.add_argument("--seconds", type=float, default=0.03, help="the length of one timing")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch finds no GPU.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")
    print("Microseconds a block. The speed-up is over the faster form of bfloat16.\n")
    forms = "PyTorch", "fused bfloat16", "int8", "speed-up"
    columns = ["Block", "Tokens", *(f"{way}: {f}" for way in ("Graph", "Eager") for f in forms)]
    print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
    for mlp, shapes in ((False, args.linears), (True, args.mlps)):
        for shape in shapes:
            report(shape, mlp, args.tokens, args.seconds)


if __name__ == "__main__":
    main()
