"""RMSNorm and LayerNorm, optionally fused with the residual add and int8 quantization."""

import torch
from torch import Tensor

from vllm_backend_ops.contracts.quantize import quantize, quantized_like
from vllm_backend_ops.op import like_first, op


def _add_residual(x: Tensor, residual: Tensor | None) -> Tensor:
    if residual is None:
        return x.float()
    total = x.float() + residual.float()
    residual.copy_(total)
    return total


def rms_normalize(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    normed = x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + eps)
    return normed if weight is None else normed * weight.float()


def _layer_normalize(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    normed = rms_normalize(x - x.mean(dim=-1, keepdim=True), weight, eps)
    return normed if bias is None else normed + bias.float()


@op(outputs=like_first, mutates=("residual",))
def rms_norm(
    x: Tensor, weight: Tensor | None, eps: float, residual: Tensor | None = None
) -> Tensor:
    """RMSNorm of `x`, or of `x + residual`, which is then also stored in `residual`."""
    return rms_normalize(_add_residual(x, residual), weight, eps).to(x.dtype)


@op(outputs=like_first, mutates=("residual",))
def layer_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    residual: Tensor | None = None,
) -> Tensor:
    """LayerNorm of `x`, or of `x + residual`, which is then also stored in `residual`."""
    return _layer_normalize(_add_residual(x, residual), weight, bias, eps).to(x.dtype)


@op(outputs=quantized_like, mutates=("residual",))
def rms_norm_quant(
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    residual: Tensor | None = None,
    smooth: Tensor | None = None,
    rotation: int = 1,
) -> tuple[Tensor, Tensor]:
    """`rms_norm` and then `quantize`, in float32 between them."""
    return quantize.reference(
        rms_normalize(_add_residual(x, residual), weight, eps), smooth, rotation
    )


@op(outputs=quantized_like, mutates=("residual",))
def layer_norm_quant(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    residual: Tensor | None = None,
    smooth: Tensor | None = None,
    rotation: int = 1,
) -> tuple[Tensor, Tensor]:
    """`layer_norm` and then `quantize`, in float32 between them."""
    return quantize.reference(
        _layer_normalize(_add_residual(x, residual), weight, bias, eps), smooth, rotation
    )
