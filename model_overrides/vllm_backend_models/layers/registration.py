"""Puts vLLM's own layers on our ops, for the head and for models that keep vLLM's forward."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from vllm.model_executor.custom_op import CustomOp, op_registry_oot
from vllm.model_executor.layers.activation import XIELU, GeluAndMul, SiluAndMul
from vllm.model_executor.layers.attention import MMEncoderAttention
from vllm.model_executor.layers.conv import Conv2dLayer, Conv3dLayer, ConvLayerBase
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, LayerNorm, RMSNorm
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.models.transformers.fusers.rms_norm import (
    TPAwareGemmaRMSNorm,
    TPAwareRMSNorm,
)

from vllm_backend_models.layers import experts, mixers, routers
from vllm_backend_models.mixers.whole_attention import attend_to_all
from vllm_backend_ops import ops
from vllm_backend_ops.pauses import between_kernels


def _rows(x: Tensor) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()


def on_rows(op: Callable[..., Tensor], x: Tensor, *arguments: Any) -> Tensor:
    """Runs an op on a tensor with any number of leading dimensions."""
    y = op(_rows(x), *arguments)
    return y.view(*x.shape[:-1], y.shape[-1])


def _rms_norm(
    x: Tensor, weight: Tensor | None, eps: float, residual: Tensor | None
) -> Tensor | tuple[Tensor, Tensor]:
    if residual is None:
        return on_rows(ops.rms_norm, x, weight, eps)
    total = residual.clone(memory_format=torch.contiguous_format)  # the caller may still need it
    return on_rows(ops.rms_norm, x, weight, eps, _rows(total)), total


def _forward_rms_norm(
    self: RMSNorm, x: Tensor, residual: Tensor | None = None
) -> Tensor | tuple[Tensor, Tensor]:
    if self.variance_size_override is not None or self.weight.ndim != 1:
        return self.forward_native(x, residual)
    return _rms_norm(x, self.weight if self.has_weight else None, self.variance_epsilon, residual)


def _forward_gemma_norm(
    self: GemmaRMSNorm, x: Tensor, residual: Tensor | None = None
) -> Tensor | tuple[Tensor, Tensor]:
    return _rms_norm(x, self.weight.float() + 1, self.variance_epsilon, residual)


def _forward_layer_norm(self: LayerNorm, x: Tensor) -> Tensor:
    return on_rows(ops.layer_norm, x, self.weight, self.bias, self.eps)


def _forward_silu_and_mul(self: SiluAndMul, x: Tensor) -> Tensor:
    return on_rows(ops.gated_activation, x, "silu")


def _forward_gelu_and_mul(self: GeluAndMul, x: Tensor) -> Tensor:
    return on_rows(ops.gated_activation, x, "gelu_tanh" if self.approximate == "tanh" else "gelu")


def _forward_xielu(self: XIELU, x: Tensor) -> Tensor:
    """Computes xIELU in float32. vLLM's computes its slopes in bfloat16, whatever the dtype."""
    above, below = (functional.softplus(each.float()) for each in (self.alpha_p, self.alpha_n))
    wide, beta = x.float(), self.beta.float()
    negative = (wide.minimum(self.eps).expm1() - wide) * (beta + below)
    return (torch.where(wide > 0, above * wide * wide, negative) + beta * wide).to(x.dtype)


def _forward_patches(self: ConvLayerBase, x: Tensor) -> Tensor:
    if not self.enable_linear:  # its patches overlap
        return self.forward_native(x)
    for dim, size in enumerate(self.kernel_size, start=2):
        x = x.unfold(dim, size, size)
    patches = x.movedim(1, self.num_dim + 1).flatten(self.num_dim + 1)
    return on_rows(ops.linear, patches, self.weight.flatten(1), self.bias).movedim(-1, 1)


def _forward_vision_attention(
    self: MMEncoderAttention,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens: Tensor | None = None,
    max_seqlen: Tensor | None = None,
    sequence_lengths: Tensor | None = None,
) -> Tensor:
    starts = [
        torch.arange(len(each) + 1) * each.shape[1] if cu_seqlens is None else cu_seqlens
        for each in (query, key)
    ]
    heads = [t.reshape(len(t) * t.shape[1], -1, self.head_size) for t in (query, key, value)]
    attended = attend_to_all(heads[0], heads[1], heads[2], starts[0], starts[1], self.scale)
    return attended.view(query.shape)


_FORWARDS: dict[type[CustomOp], Callable[..., Any]] = {
    RMSNorm: _forward_rms_norm,
    TPAwareRMSNorm: _forward_rms_norm,
    GemmaRMSNorm: _forward_gemma_norm,
    TPAwareGemmaRMSNorm: _forward_gemma_norm,
    LayerNorm: _forward_layer_norm,
    SiluAndMul: _forward_silu_and_mul,
    GeluAndMul: _forward_gelu_and_mul,
    XIELU: _forward_xielu,
    Conv2dLayer: _forward_patches,
    Conv3dLayer: _forward_patches,
    MMEncoderAttention: _forward_vision_attention,
}


class Float32LogitsProcessor(LogitsProcessor):
    """Computes logits in float32, since bfloat16 would round them by up to 1/16."""

    def _apply_head(
        self, lm_head: Any, hidden_states: Tensor, embedding_bias: Tensor | None
    ) -> Tensor:
        return lm_head.quant_method.apply(lm_head, hidden_states.float(), bias=embedding_bias)

    def forward(
        self,
        lm_head: Any,
        hidden_states: Tensor,
        embedding_bias: Tensor | None = None,
        skip_gather: bool = False,
    ) -> Tensor | None:
        if self.logits_as_input:
            # With LoRA, vLLM calls this on a wrapper that is no subclass.
            return LogitsProcessor.forward(
                self, lm_head, hidden_states, embedding_bias, skip_gather
            )
        logits = self._get_logits(hidden_states, lm_head, embedding_bias, skip_gather)
        if logits is None:
            return None
        # They are capped and scaled in ways that let a graph hold the head.
        if cap := self.soft_cap:
            between_kernels(lambda each: each.div_(cap).tanh_().mul_(cap), logits)
        return logits if self.scale == 1 else on_rows(ops.scaled_add, logits, self.scale)


# Each of these takes the place of its last base class.
_FOR_ANY_PLATFORM = (
    experts.LinearExperts,
    routers.BiasedRouter,
    routers.GroupedRouter,
    routers.RouterLinear,
    routers.TopKRouter,
    mixers.OurDeltaNet,
    mixers.OurMamba2,
    mixers.OurShortConv,
)


@cache
def register_layers() -> None:
    """Registers all our layers through vLLM's hook, which takes each name only once."""
    for layer, forward in _FORWARDS.items():
        layer.register_oot(type(layer.__name__, (layer,), {"forward_oot": forward}))
    _register(*_FOR_ANY_PLATFORM, Float32LogitsProcessor, mixers.OurLatentAttention)


def register_guest_layers() -> None:
    """Registers the experts and the recurrences. Another platform keeps its attention and head."""
    _register(*_FOR_ANY_PLATFORM)


def _register(*layers: Any) -> None:
    for ours in layers:
        if (replaced := ours.__bases__[-1]).__name__ not in op_registry_oot:
            replaced.register_oot(ours)
