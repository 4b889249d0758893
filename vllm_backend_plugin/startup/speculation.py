"""Says which speculation can be served, and makes the draft model's own config."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, get_args

from vllm.config import ModelConfig, ParallelConfig, SpeculativeConfig, VllmConfig
from vllm.config.speculative import MTPModelTypes
from vllm.engine.arg_utils import EngineArgs
from vllm.logger import init_logger
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.transformers_utils.repo_utils import file_or_path_exists, get_hf_file_to_dict

from vllm_backend_errors import RefusalError
from vllm_backend_models.families import find_family, why_unfused
from vllm_backend_models.gguf.naming import PARTS_FILE
from vllm_backend_models.spec import Mtp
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

MOST_DRAFTS = MOST_MIXED_TOKENS - 1
"""The default ceiling on drafts, with which a lone request's steps all fit a graph."""

_METHODS = "ngram", "suffix", "draft_model", "mtp", "eagle3"
_LOOKUP_OPTIONS = "num_speculative_tokens", "draft_tensor_parallel_size", *LOOKUP_LENGTHS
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
    "suffix_decoding_max_tree_depth",
    "suffix_decoding_max_cached_requests",
    "suffix_decoding_corpus_tokens",
    "draft_tensor_parallel_size",
}


@dataclass(frozen=True)
class Drafting:
    """What vLLM's `SpeculativeConfig` does not say, since it has every head as prompt lookup.

    For a head, vLLM would hash and schedule prompts otherwise, and ours need none of that.
    """

    is_by_default: bool = False
    own_head: bool = False
    """Whether to use the MTP head in the model's own checkpoint."""
    separate_head: SpeculativeConfig | None = None
    """vLLM's config of a head that has a checkpoint of its own."""


def drafting_of(config: VllmConfig) -> Drafting:
    return getattr(config.speculative_config, "drafting", Drafting())


def may_have_head(config: VllmConfig) -> bool:
    drafting = drafting_of(config)
    return bool(drafting.separate_head or (drafting.own_head and _mtp_of(config.model_config)))


def _mtp_of(model: ModelConfig) -> Mtp | None:
    family = find_family(model.hf_config)
    return family.mtp if family else None


def is_mtp(method: object) -> bool:
    """Tells whether vLLM takes this for `mtp`, as it does the families' names for their heads."""
    return method in get_args(MTPModelTypes)


def lookup_with(
    drafting: Drafting, options: dict[str, Any], model: ModelConfig, parallel: ParallelConfig
) -> SpeculativeConfig:
    """Returns the config of prompt lookup beside a head. `options` are the user's."""
    kept = {key: value for key, value in options.items() if key in _LOOKUP_OPTIONS}
    if not drafting.separate_head and (
        others := options.keys() - kept.keys() - {"method", "model"}
    ):
        raise RefusalError(f"The checkpoint's own head takes no {min(others)}. Leave it out.")
    lengths = {} if kept.keys() & LOOKUP_LENGTHS else LOOKUP_LENGTHS
    config = SpeculativeConfig(
        method="ngram",
        target_model_config=model,
        target_parallel_config=parallel,
        **{"num_speculative_tokens": MOST_DRAFTS} | lengths | kept,
    )
    config.drafting = drafting
    return config


def check_options(options: dict[str, object]) -> None:
    """Refuses unsupported options early, since vLLM downloads a draft before it checks them."""
    method = options.get("method")
    if method not in (None, "[ngram]", *_METHODS) and not is_mtp(method):
        raise RefusalError(f"vllm-backend-plugin does not support {_other_method(method)}")
    if method == "eagle3" and not (options.get("model") or options.get("subfolder")):
        raise RefusalError("The method eagle3 needs a head. Name it as the `model` beside it.")
    defaults = {field.name: field.default for field in fields(SpeculativeConfig)}
    for key in sorted(options.keys() & defaults.keys() - _OPTIONS):
        if options[key] != defaults[key]:
            raise RefusalError(
                f"vllm-backend-plugin does not support {key} in --speculative-config. Leave it out."
            )


def require_head(method: object, model: str, revision: str | None) -> None:
    """Refuses a checkpoint that is no head of this method, which vLLM would try to make one of."""
    config = json.dumps(get_hf_file_to_dict("config.json", model, revision) or {}).lower()
    marks = ("eagle3", "draft_vocab_size") if method == "eagle3" else ("assistant",)
    if config != "{}" and not any(mark in config for mark in marks):
        kind = "an EAGLE3 head" if method == "eagle3" else "an assistant of Gemma 4"
        raise RefusalError(
            f"{model} is not {kind}, as the method {method} needs. Name one, or leave out the "
            "method, which is then told from the checkpoint."
        )


def _other_method(method: object) -> str:
    return f"the speculative method {method}. Use one of {', '.join(_METHODS)}."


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
    elif not drafting_of(config).is_by_default:
        yield from _unsupported_head(drafting_of(config), model)
    if parallel.pipeline_parallel_size > 1:
        yield "speculation across pipeline stages. Use --tensor-parallel-size."
    if model.return_sampling_mask:
        yield f"speculation with --return-sampling-mask. {remedy}"
    if speculation.draft_tensor_parallel_size not in (None, parallel.tensor_parallel_size):
        yield "a draft_tensor_parallel_size that is not the model's. Leave it out."


def _unsupported_head(drafting: Drafting, model: ModelConfig) -> Iterator[str]:
    if not (drafting.own_head or drafting.separate_head):
        return
    family, head = find_family(model.hf_config), drafting.separate_head
    if cause := why_unfused(model.hf_config):
        yield f"a drafting head on {model.model}, because {cause}. Use the method ngram."
    elif family and head and head.method == "mtp" and not family.assistant:
        yield f"an assistant for {model.model}, which is no Gemma 4. Use the method ngram."
    elif family and not head and not family.mtp:
        remedy = "Name its assistant as the `model`" if family.assistant else "Use the method ngram"
        yield f"an MTP head in a checkpoint of {family.name}. {remedy}."
    if head and head.draft_model_config.quantization:
        yield "a quantized drafting head. Name a float one, which is rounded as it loads."


def default_speculation(
    arguments: EngineArgs, model: ModelConfig, parallel: ParallelConfig
) -> SpeculativeConfig | None:
    """Returns prompt lookup and any head, unless that is off, cannot work, or is not exact."""
    if not Settings.parse(arguments.additional_config).speculation:
        return None
    if obstacle := _why_no_rollback(model) or _why_not_by_default(arguments, model):
        logger.info("Speculation is off, because %s.", obstacle)
        return None
    return lookup_with(Drafting(is_by_default=True, own_head=True), {}, model, parallel)


def _why_not_by_default(arguments: EngineArgs, model: ModelConfig) -> str | None:
    device = load_backend().device
    obstacles = {
        "the model keeps vLLM's forward": why_unfused(model.hf_config),
        "the backend is not known to give the same answers": not device.batch_invariant,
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
