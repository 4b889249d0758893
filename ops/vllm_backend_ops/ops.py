"""Every op. Calling one runs the selected backend's kernel, without torch's dispatcher."""

from vllm_backend_ops.contracts.activation import (
    activation,
    activation_quant,
    gated_activation,
    gated_activation_quant,
)
from vllm_backend_ops.contracts.add import scaled_add
from vllm_backend_ops.contracts.attention import paged_attention
from vllm_backend_ops.contracts.cache import cache_write, rotary_cache_write
from vllm_backend_ops.contracts.embedding import embedding
from vllm_backend_ops.contracts.experts import experts, int8_experts, route
from vllm_backend_ops.contracts.linear import (
    int8_linear,
    linear,
    pack_int8_weight,
    weight_only_linear,
)
from vllm_backend_ops.contracts.norm import layer_norm, layer_norm_quant, rms_norm, rms_norm_quant
from vllm_backend_ops.contracts.quantize import quantize
from vllm_backend_ops.contracts.recurrent import causal_conv, grouped_linear, rg_lru
from vllm_backend_ops.contracts.sampling import filter_logits, sample, token_logprobs, token_ranks
from vllm_backend_ops.contracts.zero_points import affine_quantize, zero_point_terms

__all__ = [
    "activation",
    "activation_quant",
    "affine_quantize",
    "cache_write",
    "causal_conv",
    "embedding",
    "experts",
    "filter_logits",
    "gated_activation",
    "gated_activation_quant",
    "grouped_linear",
    "int8_experts",
    "int8_linear",
    "layer_norm",
    "layer_norm_quant",
    "linear",
    "pack_int8_weight",
    "paged_attention",
    "quantize",
    "rg_lru",
    "rms_norm",
    "rms_norm_quant",
    "rotary_cache_write",
    "route",
    "sample",
    "scaled_add",
    "token_logprobs",
    "token_ranks",
    "weight_only_linear",
    "zero_point_terms",
]
