"""The int8 experts op in decode, against dense int8 linears that read as many bytes."""

from statistics import median
from typing import Any

import torch

from timing import in_turns, speed_up
from vllm_backend_ops import ops

# Width, an expert's inner width, and experts for each token.
SHAPES = {"Qwen3-30B-A3B": (2048, 768, 8), "GPT-OSS-20B": (2880, 2880, 4)}
BYTES = 1 << 30  # on each side, so that no cache helps


def stacked(count: int, outputs: int, inputs: int) -> tuple[Any, ...]:
    packed = ops.pack_int8_weight(torch.randint(-127, 128, (outputs, inputs), dtype=torch.int8))
    return (
        packed.repeat(count, 1),
        torch.full((count, outputs), 1e-4),
        torch.ones(count, inputs),
        torch.full([count], 64, dtype=torch.int32),
    )


def compare(width: int, inner: int, top_k: int) -> str:
    steps = BYTES // (step_bytes := 3 * width * inner * top_k)
    x, weights = torch.randn(1, width), torch.ones(1, top_k)
    gate_up, down = stacked(steps * top_k, 2 * inner, width), stacked(steps * top_k, width, inner)
    choices = torch.randperm(steps * top_k).int().view(steps, 1, top_k).unbind()
    wide = stacked(steps, 2 * inner * top_k, width), stacked(steps, width, inner * top_k)
    dense = [
        (*ops.quantize(torch.randn(1, smooth.shape[1])), packed[step], scales[step])
        for step in range(steps)
        for packed, scales, smooth, _ in wide
    ]
    experts: Any = ops.stacked_experts
    stacks = "int8", [*gate_up, None, None], "int8", [*down, None, None]
    seconds = in_turns(
        {
            "experts": lambda: [experts(x, ids, weights, *stacks, "silu") for ids in choices],
            "dense": lambda: [ops.int8_linear(*arguments) for arguments in dense],
        },
        rounds=15,
    )
    rates = (f"{steps * step_bytes / median(each) / 1e9:.1f}" for each in seconds.values())
    return " | ".join([*rates, speed_up(*seconds.values())])


if __name__ == "__main__":
    print("| Sizes of | Experts, GB/s | Dense, GB/s | Ratio (range) |\n|---|---|---|---|")
    for name, shape in SHAPES.items():
        print(f"| {name} | {compare(*shape)} |")
