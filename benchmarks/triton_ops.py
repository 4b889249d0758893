"""The Triton backend's norm, quantization and int8 linear on a GPU, against PyTorch.

It needs only torch and Triton: PYTHONPATH=ops python benchmarks/triton_ops.py
"""

import argparse
from collections.abc import Callable

import torch
from torch.nn import functional
from triton.testing import do_bench

from vllm_backend_ops.backends.triton.linear import int8_linear
from vllm_backend_ops.backends.triton.rows import rms_norm_quant


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--tokens", type=int, default=2048)
    args = parser.parse_args()
    if (device := torch.accelerator.current_accelerator(check_available=True)) is None:
        parser.error("torch finds no accelerator.")
    with device:
        x, weight = (torch.randn(rows, args.width).bfloat16() for rows in (args.tokens, args.width))
        qweight, ones = (40 * weight).clamp(-127, 127).to(torch.int8), torch.ones(args.width)
    gain = ones.bfloat16()
    values, scales = rms_norm_quant(x, gain, 1e-5)

    def with_int_mm() -> torch.Tensor:
        normed = functional.rms_norm(x, [args.width], gain) * gain
        steps = normed.abs().amax(dim=1, keepdim=True) / 127
        sums = torch._int_mm((normed / steps).round().to(torch.int8), qweight.T)
        return (sums * steps * ones).bfloat16()

    candidates: dict[str, Callable[[], object]] = {
        "PyTorch, bfloat16": lambda: functional.linear(
            functional.rms_norm(x, [args.width], gain), weight
        ),
        "PyTorch, torch._int_mm": with_int_mm,
        "Ours": lambda: int8_linear(
            *rms_norm_quant(x, gain, 1e-5, None, ones, 64), qweight, ones, out_dtype=x.dtype
        ),
        "Our norm and quantization alone": lambda: rms_norm_quant(x, gain, 1e-5, None, ones, 64),
        "Our linear alone": lambda: int8_linear(values, scales, qweight, ones, out_dtype=x.dtype),
        "torch._int_mm alone": lambda: torch._int_mm(values, qweight.T),
    }
    times = {name: do_bench(run, return_mode="median") for name, run in candidates.items()}
    print("| Norm and linear | Microseconds | Against bfloat16 |\n|---|---|---|")
    for name, milliseconds in times.items():
        ratio = times["PyTorch, bfloat16"] / milliseconds
        print(f"| {name} | {1e3 * milliseconds:.0f} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
