"""Defaults for vLLM's scheduler that suit a CPU."""

from typing import Any

from vllm.config import ModelConfig, ParallelConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.logger import init_logger
from vllm.usage.usage_lib import UsageContext

from vllm_backend_models.families import find_family
from vllm_backend_models.patches import PatchSet
from vllm_backend_plugin import host

logger = init_logger(f"vllm.{__name__}")

SCHEDULING_PATCHES = PatchSet(
    "vLLM has no hook for its scheduler's defaults: its steps would stall a CPU's streams, and it "
    "would split a prompt whose tokens see later ones."
)
_size_steps = EngineArgs._set_default_max_num_seqs_and_batched_tokens_args
_choose_features = EngineArgs._set_default_chunked_prefill_and_prefix_caching_args

# Multiply-adds that one AVX2 core does in a second of prefill.
_INT8_RATE, _FLOAT_RATE = 55e9, 22e9
_LEAST_TOKENS, _MOST_TOKENS = 64, 2048


def needs_whole_prompts(model: ModelConfig) -> bool:
    family = find_family(model.hf_config)
    return family is not None and (family.whole_prompts or model.is_encoder_decoder)


def image_tokens(model: ModelConfig) -> int:
    """That a request keeps for its cross-attention."""
    return getattr(model.hf_config, "max_source_positions", 0) if model.is_encoder_decoder else 0


def step_tokens(model: ModelConfig, threads: int) -> int:
    """About a second's work; but enough that reading the weights is a small part of it."""
    # Near the count of weights that a token meets, with or without experts.
    per_token = 12 * model.get_hidden_size() ** 2 * model.get_total_num_hidden_layers()
    tokens = threads * (_INT8_RATE if model.quantization else _FLOAT_RATE) / max(per_token, 1)
    return max(_LEAST_TOKENS, min(int(tokens) // 32 * 32, _MOST_TOKENS))


@SCHEDULING_PATCHES.replaces(f"vllm.engine.arg_utils.EngineArgs.{_size_steps.__name__}")
def _size_steps_for_streams(
    self: Any, usage_context: Any, model_config: ModelConfig, parallel_config: ParallelConfig
) -> None:
    streams = usage_context == UsageContext.OPENAI_API_SERVER and self.enable_chunked_prefill
    if streams and self.max_num_batched_tokens is None and model_config.runner_type == "generate":
        threads = host.thread_count(0, parallel_config.local_world_size)
        tokens = step_tokens(model_config, threads * parallel_config.tensor_parallel_size)
        tokens *= 2 if self.performance_mode == "throughput" else 1
        self.max_num_batched_tokens = tokens = max(tokens, self.max_num_seqs or 0)
        logger.info("A step takes up to %d tokens (--max-num-batched-tokens).", tokens)
    _size_steps(self, usage_context, model_config, parallel_config)
    if needs_whole_prompts(model_config):
        least = model_config.max_model_len, image_tokens(model_config)
        self.max_num_batched_tokens = max(self.max_num_batched_tokens, *least)


@SCHEDULING_PATCHES.replaces(f"vllm.engine.arg_utils.EngineArgs.{_choose_features.__name__}")
def _keep_prompts_whole(self: Any, model_config: ModelConfig) -> None:
    _choose_features(self, model_config)
    if needs_whole_prompts(model_config):
        logger.warning(
            "This model needs each prompt whole, so chunked prefill and prefix caching are off."
        )
        self.enable_chunked_prefill = self.enable_prefix_caching = False
