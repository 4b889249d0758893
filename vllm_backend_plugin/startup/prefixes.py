"""Sets vLLM's prefix cache to reuse as much as it can, since on a CPU a prompt takes minutes."""

import os
from collections.abc import Iterator

from vllm.config import KVTransferConfig, VllmConfig
from vllm.engine.arg_utils import EngineArgs

from vllm_backend_models.families import why_unfused
from vllm_backend_plugin.settings import Settings
from vllm_backend_plugin.startup.scheduling import recurrent_layers
from vllm_backend_plugin.startup.verdict import reads_checkpoint
from vllm_backend_plugin.weights.plan import plan_of

_CONNECTOR = "vllm_backend_plugin.engine.disk_cache.connector"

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
    if is_fine and not cache.user_specified_block_size:
        cache.prefix_match_unit = cache.prefix_match_unit or _MATCH_UNIT
        cache.enable_mamba_shared_prefix_checkpoint = True


def answer_checkpoint_tokens(config: VllmConfig) -> int | None:
    """Returns how often a state is kept during an answer, beside the ends of blocks."""
    cache = config.cache_config
    if not (cache.enable_prefix_caching and (unit := cache.prefix_match_unit)):
        return None
    return -(-_ANSWER_CHECKPOINT_TOKENS // unit) * unit


def connect_disk_cache(arguments: EngineArgs) -> None:
    """Names our KV connector, if the settings ask for a prefix cache on disk."""
    settings = Settings.parse(arguments.additional_config)
    if settings.prefix_cache_dir and arguments.kv_transfer_config is None:
        arguments.kv_transfer_config = KVTransferConfig(
            kv_connector="DiskConnector",
            kv_connector_module_path=_CONNECTOR,
            kv_role="kv_both",
            kv_load_failure_policy="recompute",
        )


def has_disk_cache(config: VllmConfig) -> bool:
    return getattr(config.kv_transfer_config, "kv_connector_module_path", None) == _CONNECTOR


def unsupported_disk_cache(config: VllmConfig) -> Iterator[str]:
    settings, load = Settings.parse(config.additional_config), config.load_config
    if not settings.prefix_cache_dir:
        if settings.prefix_cache_gib:
            yield "prefix_cache_gib without a prefix_cache_dir. Name the folder too."
    elif os.path.isfile(folder := settings.prefix_cache_folder):  # noqa: PTH113 (it may be locked)
        yield f"the file {folder} as prefix_cache_dir. Name a folder."
    elif not config.cache_config.enable_prefix_caching:
        yield "prefix_cache_dir where prefix caching is off. Leave it out."
    elif not (plan_of(load) or reads_checkpoint(load)):
        yield f"prefix_cache_dir with --load-format {load.load_format}. Leave out one of them."
