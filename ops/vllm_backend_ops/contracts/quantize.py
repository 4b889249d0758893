"""Dynamic per-token int8 quantization, with smoothing and a Hadamard rotation."""

from typing import Any

import torch
from torch import Tensor

from vllm_backend_ops.op import op


def rotate(x: Tensor, block: int) -> Tensor:
    """The orthonormal Walsh-Hadamard transform of each `block` adjacent columns."""
    width = x.shape[-1]
    if block < 1 or block & (block - 1) or width % block:
        raise ValueError(
            f"rotation must be a power of two that divides the width {width}, not {block}"
        )
    sylvester = torch.tensor([[1.0, 1.0], [1.0, -1.0]], dtype=x.dtype, device=x.device)
    hadamard = x.new_full((1, 1), block**-0.5)
    while len(hadamard) < block:
        hadamard = torch.kron(hadamard, sylvester)
    return (x.unflatten(-1, (width // block, block)) @ hadamard).flatten(-2)


def quantized_like(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=torch.int8), x.new_empty(x.shape[0], dtype=torch.float32)


@op(outputs=quantized_like)
def quantize(x: Tensor, smooth: Tensor | None = None, rotation: int = 1) -> tuple[Tensor, Tensor]:
    """Multiplies by `smooth` [width], rotates blocks of `rotation` columns, and rounds to int8.

    Returns values within ±127 and a float32 scale for each token. A token that is not finite
    gets a scale that is not finite.
    """
    smoothed = x.float() if smooth is None else x.float() * smooth.float()
    rotated = rotate(smoothed, rotation)
    scales = (rotated.abs().amax(dim=-1) / 127).clamp(min=torch.finfo(torch.float32).tiny)
    return (rotated / scales[:, None]).round().to(torch.int8), scales
