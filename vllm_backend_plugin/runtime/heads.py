"""Finds and loads the served model's drafting head, and puts it on the fused decoder."""

import pkgutil
from functools import partial
from typing import Any, NamedTuple

from torch import nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from vllm_backend_models.bind import find_decoder
from vllm_backend_models.blocks.embedding import embedding
from vllm_backend_models.decoder import Embedding
from vllm_backend_models.heads.eagle3 import bind_eagle3
from vllm_backend_models.heads.fused import FusedHead, Transform
from vllm_backend_models.heads.mtp import bind_mtp
from vllm_backend_models.heads.vocabulary import cheap_head, whole_head
from vllm_backend_models.roles import Binder
from vllm_backend_ops.registry import active_device
from vllm_backend_plugin.conversion.heads import round_in_memory
from vllm_backend_plugin.weights.heads import MtpLoader, SeparateHeadLoader

CHEAP_TOKENS = 1 << 16
"""BPE gives the commonest tokens the lowest ids, so the cheap head has the first this many."""


class LoadedHead(NamedTuple):
    head: FusedHead
    config: VllmConfig
    """Lists the head's attention layers, beside the served model's."""
    state_width: int
    logits: Transform
    cheap_logits: Transform
    cheap_tokens: int
    """How many tokens `cheap_logits` scores; or 0, if there is no cheaper head."""


def load_head(
    loader: MtpLoader | SeparateHeadLoader, model: nn.Module, served: VllmConfig, chunk_tokens: int
) -> LoadedHead:
    """Raises a NotExpressibleError if the head does not fit the served `model`."""
    modules = loader.load_head(model)
    with active_device():
        return _bind(loader, modules, model, served, chunk_tokens)


def _bind(
    loader: MtpLoader | SeparateHeadLoader,
    modules: nn.Module,
    model: nn.Module,
    served: VllmConfig,
    chunk_tokens: int,
) -> LoadedHead:
    model_config, text_config = served.model_config, served.model_config.hf_text_config
    family, decoder = find_decoder(model, model_config)
    if served.quant_config:
        round_in_memory(modules)
    limits = model_config.max_model_len, served.scheduler_config.max_num_batched_tokens
    binder = Binder(modules, *limits, chunk_tokens)
    table = binder.claim(decoder, family.embedding)
    embed: Embedding = embedding(table, family.embedding_scale(text_config), binder.rows)
    width = text_config.hidden_size
    if isinstance(loader, MtpLoader):
        head = bind_mtp(binder, embed)
    elif loader.config.speculative_config.method == "eagle3":
        head = bind_eagle3(binder, embed, text_config)
        width = head.decoder.config.hidden_size
    else:
        head = pkgutil.resolve_name(family.assistant or "")(binder, embed, text_config)
    *both, tokens = _vocabulary_heads(head, model, is_quantized=bool(served.quant_config))
    logits, cheap_logits = (partial(_normed_logits, head, each) for each in both)
    return LoadedHead(head, loader.config, width, logits, cheap_logits, tokens)


def _vocabulary_heads(
    head: FusedHead, model: nn.Module, is_quantized: bool
) -> tuple[Any, Any, int]:
    """Returns the head for all tokens, the cheap one, and how many tokens that has."""
    if head.own_logits:
        return head.own_logits, None, 0
    lm_head: Any = head.lm_head or next(x for x in model.modules() if isinstance(x, ParallelLMHead))
    tokens, whole = lm_head.org_vocab_size, whole_head(lm_head)
    if head.lm_head and is_quantized:
        whole = cheap_head(lm_head, tokens) or whole
    pays = 2 * tokens >= 3 * CHEAP_TOKENS and head.token_ids is None
    cheap = cheap_head(lm_head, CHEAP_TOKENS) if pays else None
    return whole, cheap, CHEAP_TOKENS if cheap else 0


def _normed_logits(head: FusedHead, logits: Transform, states: Any) -> Any:
    return logits(head.logits_norm(states))
