"""Gives vLLM's scheduler the defaults that suit a CPU."""

from typing import Any

from vllm.config import ModelConfig
from vllm.logger import init_logger
from vllm.usage.usage_lib import UsageContext

from vllm_backend_ops.registry import load_backend
from vllm_backend_plugin.patching import Method, PatchSet
from vllm_backend_plugin.startup.scheduling import (
    cross_attention_tokens,
    lone_step_tokens,
    needs_whole_images,
    needs_whole_prompts,
    step_tokens,
)
from vllm_backend_plugin.system import host

logger = init_logger(f"vllm.{__name__}")

SCHEDULING_PATCHES = PatchSet(
    "vLLM has no hook for its scheduler's defaults: its steps would stall a CPU's streams, and it "
    "would split a prompt whose tokens see later ones."
)
_ARGUMENTS = "vllm.engine.arg_utils.EngineArgs"


@SCHEDULING_PATCHES.wraps(f"{_ARGUMENTS}._set_default_max_num_seqs_and_batched_tokens_args")
def _default_token_budget(
    original: Method, self: Any, usage_context: Any, model_config: ModelConfig, parallel_config: Any
) -> None:
    streams = usage_context == UsageContext.OPENAI_API_SERVER and self.enable_chunked_prefill
    streams = streams and not needs_whole_images(model_config)  # vLLM then makes room for one.
    streams = streams and model_config.runner_type == "generate"
    streams = streams and load_backend().is_on_host  # Only a CPU's rate is known.
    if is_default := streams and self.max_num_batched_tokens is None:
        threads = host.thread_count(0, parallel_config.local_world_size)
        tokens = step_tokens(model_config, threads * parallel_config.tensor_parallel_size)
        tokens *= 2 if self.performance_mode == "throughput" else 1
        self.max_num_batched_tokens = tokens = max(tokens, self.max_num_seqs or 0)
        logger.info("A shared step takes up to %d tokens (--max-num-batched-tokens).", tokens)
    original(self, usage_context, model_config, parallel_config)
    if needs_whole_prompts(model_config):
        least = model_config.max_model_len, cross_attention_tokens(model_config)
        self.max_num_batched_tokens = max(self.max_num_batched_tokens, *least)
    if self.enable_lora and self.most_drafts:
        _make_room(self, self.max_num_seqs * (1 + self.most_drafts))  # as vLLM's LoRA needs
    # Stages overlap a prompt's steps, and replicas with experts take their steps together.
    elif is_default and self.pipeline_parallel_size == self.data_parallel_size == 1:
        _make_room(self, lone_step_tokens(self.max_num_batched_tokens))


def _make_room(arguments: Any, tokens: int) -> None:
    """Enlarges the buffers to hold `tokens`, but not the steps that requests share."""
    step = arguments.max_num_batched_tokens
    arguments.max_num_scheduled_tokens = arguments.max_num_scheduled_tokens or step
    arguments.max_num_batched_tokens = max(step, tokens)


@SCHEDULING_PATCHES.wraps(f"{_ARGUMENTS}._set_default_chunked_prefill_and_prefix_caching_args")
def _keep_prompts_whole(original: Method, self: Any, model_config: ModelConfig) -> None:
    original(self, model_config)
    if needs_whole_prompts(model_config):
        logger.warning(
            "This model needs each prompt whole, so chunked prefill and prefix caching are off."
        )
        self.enable_chunked_prefill = self.enable_prefix_caching = False
