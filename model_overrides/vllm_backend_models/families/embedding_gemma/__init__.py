"""Gemma3 without a head. EmbeddingGemma's tokens see those after them too."""

from dataclasses import replace
from typing import Any

from vllm_backend_models.families import gemma3
from vllm_backend_models.mixers.encoder_attention import EncoderAttention
from vllm_backend_models.spec import Layer


def _layer(config: Any, index: int) -> Layer:
    layer = gemma3.FAMILY.layer(config, index)
    if not config.use_bidirectional_attention:
        return layer
    return replace(layer, mixer=EncoderAttention(head_norms=("q_norm", "k_norm")))


FAMILY = replace(
    gemma3.FAMILY,
    name="EmbeddingGemma",
    architectures=("Gemma3TextModel",),
    layer=_layer,
    decoder="",
)
