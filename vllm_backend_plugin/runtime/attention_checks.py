"""Refuses a loaded model whose attention is not what its config and its context call for."""

import re

from torch import nn
from vllm.config import ModelConfig
from vllm.model_executor.layers.attention import Attention

from vllm_backend_errors import RefusalError


def check_attention(model: nn.Module, model_config: ModelConfig) -> None:
    """Checks each layer's window and rotary table, on the fused decoder or vLLM's forward."""
    for parent in model.modules():
        for layer in parent.children():
            if isinstance(layer, Attention):
                _require_window(layer, model_config)
                _require_positions(getattr(parent, "rotary_emb", None), model_config)


def _require_window(layer: Attention, model_config: ModelConfig) -> None:
    kinds = getattr(model_config.hf_text_config, "layer_types", None)
    window, index = model_config.get_sliding_window(), re.search(r"\.(\d+)\.", layer.layer_name)
    if not (kinds and window and index) or layer.sliding_window:
        return
    if kinds[int(index[1])] == "sliding_attention":
        raise RefusalError(
            f"The config's layer_types give layer {index[1]} a sliding_window of {window}, which "
            f"vLLM's {model_config.architecture} ignores. Pass --model-impl transformers, or "
            f"--disable-sliding-window to serve a context of {window} tokens."
        )


def _require_positions(rotary: nn.Module | None, model_config: ModelConfig) -> None:
    table = getattr(rotary, "cos_sin_cache", None)
    if table is not None and len(table) < model_config.max_model_len:
        raise RefusalError(
            f"The context is {model_config.max_model_len} tokens, but the model's rotary table "
            f"holds {len(table)}. Pass --max-model-len {len(table)}, or raise "
            "max_position_embeddings with --hf-overrides."
        )
