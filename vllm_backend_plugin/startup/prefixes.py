"""Sets vLLM's prefix cache to reuse as much as it can, since on a CPU a prompt takes minutes."""

from vllm.config import VllmConfig

from vllm_backend_models.families import why_unfused
from vllm_backend_plugin.startup.scheduling import recurrent_layers

_MATCH_UNIT = 32
"""Our attention's blocks have this many tokens, and a hybrid's some multiple of it."""

_ANSWER_CHECKPOINT_TOKENS = 64
"""A hybrid keeps its state this often while it answers. No step with drafts passes such a place."""


def reuse_prefixes_finely(config: VllmConfig) -> None:
    cache, model = config.cache_config, config.model_config
    if not cache.enable_prefix_caching:
        return
    # By default, vLLM keeps states and windows only at a prompt's end, so a second chat finds none.
    cache.prefix_cache_retention_interval = cache.prefix_cache_retention_interval or None
    has_both_kinds = 0 < len(recurrent_layers(model)) < model.get_total_num_hidden_layers()
    # vLLM matches inside blocks only beside full attention.
    is_fine = has_both_kinds and not (why_unfused(model.hf_config) or model.get_sliding_window())
    if is_fine and not (cache.user_specified_block_size or config.kv_transfer_config):
        cache.prefix_match_unit = cache.prefix_match_unit or _MATCH_UNIT
        cache.enable_mamba_shared_prefix_checkpoint = True


def answer_checkpoint_tokens(config: VllmConfig) -> int | None:
    """Returns how often a state is kept during an answer, beside the ends of blocks."""
    cache = config.cache_config
    if not (cache.enable_prefix_caching and (unit := cache.prefix_match_unit)):
        return None
    return -(-_ANSWER_CHECKPOINT_TOKENS // unit) * unit
