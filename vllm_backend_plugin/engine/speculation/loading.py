"""Chooses and loads the drafters that an engine's config asks for."""

from typing import Any

from vllm.config import VllmConfig
from vllm.logger import init_logger

from vllm_backend_errors import RefusalError
from vllm_backend_models.roles import NotExpressibleError
from vllm_backend_ops.hooks import Recorder
from vllm_backend_plugin.engine.speculation.draft_cache import DraftCache
from vllm_backend_plugin.engine.speculation.draft_model import DraftModel
from vllm_backend_plugin.engine.speculation.drafter import Drafter
from vllm_backend_plugin.engine.speculation.head import HeadDrafter
from vllm_backend_plugin.engine.speculation.lookup import PromptLookup
from vllm_backend_plugin.engine.speculation.suffix import EarlierAnswers
from vllm_backend_plugin.runtime.heads import load_head
from vllm_backend_plugin.settings import Settings
from vllm_backend_plugin.startup.planning import prepare_weights
from vllm_backend_plugin.startup.speculation import LOOKUP_LENGTHS, draft_config, drafting_of
from vllm_backend_plugin.weights.heads import MtpLoader, SeparateHeadLoader

logger = init_logger(f"vllm.{__name__}")


def load_drafters(runner: Any, recorder: Recorder | None) -> list[Drafter]:
    """Returns the drafters of a runner whose model is loaded. Any that takes steps is the last."""
    config, states = runner.vllm_config, runner.req_states
    options = config.speculative_config
    chunk_tokens = Settings.parse(config.additional_config).mlp_chunk_tokens
    if options.method == "draft_model":
        prepare_weights(own := draft_config(config))
        own.device_config = config.device_config
        return [DraftModel(own, states, runner.sampler, recorder, chunk_tokens)]
    if options.method == "suffix":
        longest = options.suffix_decoding_max_tree_depth
        limits = options.suffix_decoding_corpus_tokens, options.suffix_decoding_max_cached_requests
        lookup = PromptLookup(states, min(LOOKUP_LENGTHS["prompt_lookup_min"], longest), longest)
        return [lookup, EarlierAnswers(states, longest, *limits)]
    lookup = PromptLookup(states, options.prompt_lookup_min, options.prompt_lookup_max)
    try:
        if not (loader := _head_loader(config)):
            return [lookup]
        if not runner.is_fused:
            raise NotExpressibleError("the model keeps vLLM's forward")
        loaded = load_head(loader, runner.model, config, chunk_tokens)
    except (NotExpressibleError, RefusalError) as cause:
        if drafting_of(config).is_by_default:
            logger.warning("The MTP head is not used, and only prompt lookup drafts: %s", cause)
            return [lookup]
        if isinstance(cause, RefusalError):
            raise
        message = f"The drafting head cannot serve {config.model_config.model}, because {cause}."
        raise RefusalError(f"{message} Choose one that was trained for that model.") from None
    logger.info("Drafts come from a head and from prompt lookup.")
    cache = DraftCache(loaded.config, config.compilation_config.static_forward_context)
    return [lookup, HeadDrafter(loaded, cache, states, runner.sampler, recorder)]


def _head_loader(config: VllmConfig) -> MtpLoader | SeparateHeadLoader | None:
    drafting = drafting_of(config)
    if drafting.separate_head:
        return SeparateHeadLoader(config, drafting.separate_head)
    loader = MtpLoader.find(config) if drafting.own_head else None
    if drafting.own_head and not (loader or drafting.is_by_default):
        raise RefusalError(
            f"{config.model_config.model} holds no MTP head. Serve a checkpoint that has kept it, "
            "or leave out --speculative-config."
        )
    return loader
