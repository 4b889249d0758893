"""Lets speculation through to our runner."""

from copy import copy
from typing import Any

from vllm.engine.arg_utils import EngineArgs

from vllm_backend_plugin.patching import Method, PatchSet
from vllm_backend_plugin.startup.gguf import redirect_gguf
from vllm_backend_plugin.startup.speculation import (
    LOOKUP_LENGTHS,
    MOST_DRAFTS,
    Drafting,
    check_options,
    default_speculation,
    is_mtp,
    lookup_with,
    require_head,
)

SPECULATION_PATCHES = PatchSet(
    "vLLM refuses speculation on its CPU runner, tunes prompt lookup for drafts that are always "
    "verified, and sets limits that only its own drafters have."
)


@SPECULATION_PATCHES.wraps(
    "vllm.config.VllmConfig._get_standalone_cpu_model_runner_unsupported_features"
)
def _allow_speculation(original: Method, self: Any) -> list[str]:
    return [feature for feature in original(self) if feature != "speculative decoding"]


@SPECULATION_PATCHES.wraps(f"{EngineArgs.__module__}.EngineArgs.create_speculative_config")
def _create_speculative_config(
    original: Method, self: EngineArgs, target_model_config: Any, target_parallel_config: Any
) -> Any:
    options = {key.replace("-", "_"): each for key, each in (self.speculative_config or {}).items()}
    flags = {"method": self.spec_method, "model": self.spec_model}
    flags["num_speculative_tokens"] = self.spec_tokens
    given = {key: value for key, value in flags.items() if value} | options
    check_options(given)
    targets = target_model_config, target_parallel_config
    method, model = given.get("method"), given.get("model")
    if {method, model} & {"ngram", "[ngram]"}:
        if not (given.get("prompt_lookup_min") or given.get("prompt_lookup_max")):
            options |= LOOKUP_LENGTHS
    elif model and not (is_mtp(method) and model == self.model):
        if method == "eagle3" or is_mtp(method):
            require_head(method, model, given.get("revision"))
        draft = EngineArgs(model, revision=given.get("revision"), download_dir=self.download_dir)
        draft.language_model_only = True  # A GGUF drafter has no use for a projector beside it.
        redirect_gguf(draft)
        options["model"], self.spec_model = draft.model, None
    if (method in ("suffix", "eagle3") or is_mtp(method)) and "num_speculative_tokens" not in given:
        options["num_speculative_tokens"] = MOST_DRAFTS
    self.speculative_config = options or None
    if is_mtp(method) and model in (None, self.model) and not given.get("subfolder"):
        config = lookup_with(Drafting(own_head=True), given, *targets)
    else:
        config = original(self, *targets) or default_speculation(self, *targets)
    if config and config.method in ("mtp", "eagle3"):
        given = {"num_speculative_tokens": config.num_speculative_tokens} | given
        config = lookup_with(Drafting(separate_head=config), given, *targets)
    self.most_drafts = config.num_speculative_tokens if config else 0  # The steps are sized next.
    return config


@SPECULATION_PATCHES.replaces(
    "vllm.config.SpeculativeConfig.verify_equal_vocab_size_if_draft_model"
)
def _allow_other_padding(self: Any) -> None:
    """Skips the size check: models pad one vocabulary differently. We compare the tokenizers."""


@SPECULATION_PATCHES.replaces("vllm.config.VllmConfig._limit_max_model_len_to_draft")
def _ignore_the_drafts_context_limit(self: Any) -> None:
    """Keeps the model's context length. Past its own, our draft model just stops drafting."""


@SPECULATION_PATCHES.wraps("vllm.sampling_params.BeamSearchParams.configure_logprobs")
def _allow_beam_lists(original: Method, self: Any, sampling_params: Any, config: Any) -> None:
    plain = copy(config)
    plain.speculative_config = None
    original(self, sampling_params, plain)
