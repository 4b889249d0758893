"""Says which speculation can be served, and makes the draft model's own config."""

import json
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path

from vllm.config import ModelConfig, ParallelConfig, SpeculativeConfig, VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.logger import init_logger
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.transformers_utils.repo_utils import file_or_path_exists

from vllm_backend_errors import RefusalError
from vllm_backend_models.families import why_unfused
from vllm_backend_models.gguf.naming import PARTS_FILE
from vllm_backend_ops.registry import load_backend
from vllm_backend_plugin.runtime.graphs import MOST_MIXED_TOKENS
from vllm_backend_plugin.settings import Settings
from vllm_backend_plugin.startup.arguments import checked_config
from vllm_backend_plugin.startup.scheduling import needs_whole_prompts
from vllm_backend_plugin.startup.schemes import stored_settings
from vllm_backend_plugin.weights.schemes.config import METHOD

logger = init_logger(f"vllm.{__name__}")

LOOKUP_LENGTHS = {"prompt_lookup_min": 2, "prompt_lookup_max": 8}
"""How many tokens prompt lookup matches, unless the user says."""

_METHODS = "ngram", "draft_model"
_TOKENIZERS = "tokenizer.json", "tokenizer_config.json"
_OPTIONS = {
    "method",
    "model",
    "subfolder",
    "revision",
    "code_revision",
    "quantization",
    "max_model_len",
    "num_speculative_tokens",
    "num_speculative_tokens_per_batch_size",
    "prompt_lookup_min",
    "prompt_lookup_max",
    "draft_tensor_parallel_size",
}


def check_options(options: dict[str, object]) -> None:
    """Refuses unsupported options early, since vLLM downloads a draft before it checks them."""
    method = options.get("method")
    if method not in (None, "[ngram]", *_METHODS):
        raise RefusalError(f"vllm-backend-plugin does not support {_other_method(method)}")
    defaults = {field.name: field.default for field in fields(SpeculativeConfig)}
    for key in sorted(options.keys() & defaults.keys() - _OPTIONS):
        if options[key] != defaults[key]:
            raise RefusalError(
                f"vllm-backend-plugin does not support {key} in --speculative-config. Leave it out."
            )


def _other_method(method: object) -> str:
    return f"the speculative method {method}. Use {' or '.join(_METHODS)}."


def unsupported_speculation(config: VllmConfig) -> Iterator[str]:
    if (speculation := config.speculative_config) is None:
        return
    model, parallel = config.model_config, config.parallel_config
    remedy = "Leave out --speculative-config."
    if speculation.method not in _METHODS:  # vLLM may tell it from the draft's checkpoint.
        yield _other_method(speculation.method)
    if not Settings.parse(config.additional_config).speculation:
        yield '--speculative-config together with "speculation": false. Leave out one of them.'
    if obstacle := _why_no_rollback(model):
        yield f"speculation on {model.model}, because {obstacle}. {remedy}"
    elif has_draft_model(config) and has_recurrent_state(model):
        yield "a draft model beside a model with recurrent state. Use the method ngram."
    if parallel.pipeline_parallel_size > 1:
        yield "speculation across pipeline stages. Use --tensor-parallel-size."
    if model.return_sampling_mask:
        yield f"speculation with --return-sampling-mask. {remedy}"
    if speculation.draft_tensor_parallel_size not in (None, parallel.tensor_parallel_size):
        yield "a draft_tensor_parallel_size that is not the model's. Leave it out."


def default_speculation(
    arguments: EngineArgs, model: ModelConfig, parallel: ParallelConfig
) -> SpeculativeConfig | None:
    """Returns prompt lookup, unless it is turned off, cannot work, or could change an answer."""
    if not Settings.parse(arguments.additional_config).speculation:
        return None
    if obstacle := _why_no_rollback(model) or _why_not_by_default(arguments, model):
        logger.info("Speculation is off, because %s.", obstacle)
        return None
    config = SpeculativeConfig(
        method="ngram",
        num_speculative_tokens=MOST_MIXED_TOKENS - 1,  # A lone request's steps all fit a graph.
        target_model_config=model,
        target_parallel_config=parallel,
        **LOOKUP_LENGTHS,
    )
    config.is_by_default = True
    return config


def is_by_default(config: VllmConfig) -> bool:
    return getattr(config.speculative_config, "is_by_default", False)


def _why_not_by_default(arguments: EngineArgs, model: ModelConfig) -> str | None:
    obstacles = {
        "the model keeps vLLM's forward": why_unfused(model.hf_config),
        "only the cpu backend is known to give the same answers": load_backend().name != "cpu",
        "the model is split into pipeline stages": arguments.pipeline_parallel_size > 1,
        "--return-sampling-mask is set": model.return_sampling_mask,
        "--enable-trace-replay is set": model.enable_trace_replay,
        "--watermark-config is set": arguments.watermark_config,
    }
    return next((obstacle for obstacle, holds in obstacles.items() if holds), None)


def has_recurrent_state(model: ModelConfig) -> bool:
    return model.is_hybrid or model.is_attention_free


def _why_no_rollback(model: ModelConfig) -> str | None:
    if model.runner_type == "pooling":
        return "the model generates no tokens"
    if has_recurrent_state(model) and why_unfused(model.hf_config):
        return "a recurrent state can be rolled back only on the fused decoder"
    return "the model takes each prompt whole" if needs_whole_prompts(model) else None


def has_draft_model(config: VllmConfig) -> bool:
    return getattr(config.speculative_config, "method", None) == "draft_model"


def draft_config(config: VllmConfig) -> VllmConfig:
    """Returns the config that would serve the draft alone, so that it takes the model's path."""
    speculation, model = config.speculative_config, config.model_config
    steps, draft = config.scheduler_config, speculation.draft_model_config
    recurs = "it has a recurrent state" if has_recurrent_state(draft) else None
    if cause := why_unfused(draft.hf_config) or recurs or _why_no_rollback(draft):
        raise RefusalError(f"{draft.model} cannot be a draft, because {cause}. Choose another.")
    # Rounding a draft changes no answer, and beside a quantized model it must be quick.
    converts = config.quant_config and not stored_settings(draft)
    cache_dtype = config.cache_config.cache_dtype
    own = checked_config(
        EngineArgs(
            draft.model,
            revision=draft.revision,
            code_revision=draft.code_revision,
            tokenizer=_own_tokenizer(draft) or model.tokenizer,
            trust_remote_code=model.trust_remote_code,
            hf_token=model.hf_token,
            download_dir=config.load_config.download_dir,
            quantization=speculation.quantization or (METHOD if converts else None),
            max_model_len=draft.max_model_len,
            max_num_seqs=steps.max_num_seqs,
            max_num_batched_tokens=max(steps.max_num_batched_tokens, 2 * steps.max_num_seqs),
            kv_cache_dtype=cache_dtype if cache_dtype.startswith("int8") else "auto",
            tensor_parallel_size=config.parallel_config.tensor_parallel_size,
            language_model_only=True,
            additional_config={"speculation": False},
        )
    )
    if not model.skip_tokenizer_init:
        _require_same_tokens(model, own.model_config)
    return own


def _own_tokenizer(draft: ModelConfig) -> str | None:
    if (parts := Path(draft.model, PARTS_FILE)).is_file():
        return json.loads(parts.read_text())[0]
    has = any(file_or_path_exists(draft.model, name, draft.revision) for name in _TOKENIZERS)
    return draft.model if has else None


def _require_same_tokens(model: ModelConfig, draft: ModelConfig) -> None:
    """Refuses a draft with another vocabulary. A few special tokens may differ, as by tuning."""
    ours, theirs = (cached_tokenizer_from_config(each).get_vocab() for each in (model, draft))
    if 10 * len(ours.items() - theirs.items()) > len(ours):
        raise RefusalError(
            f"The draft {draft.model} has another vocabulary than {model.model}. Choose a draft "
            "with the same tokenizer, or the method ngram."
        )
