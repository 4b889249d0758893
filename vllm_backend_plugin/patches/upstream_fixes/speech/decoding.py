"""Decodes a transcript so that no speech is lost, and the same sound gives the same words."""

from typing import Any

from vllm_backend_models.families import transcribes
from vllm_backend_plugin import compat
from vllm_backend_plugin.patching import Method, PatchSet

RULE_PATCHES = PatchSet("vLLM's CPU sampler has no hook for a model's own rules, as Whisper's are.")
RETRY_PATCHES = PatchSet(
    "vLLM draws an unsure transcript again at random, but not in a stream, so the formats differ."
)
_SAMPLER = "vllm.v1.worker.cpu.sampler.CPUSampler"


@RULE_PATCHES.wraps(f"{_SAMPLER}.__init__")
def _add_rules(original: Method, self: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
    original(self, vllm_config, *args, **kwargs)
    if transcribes(vllm_config.model_config.hf_config):
        from vllm_backend_models.families.whisper.rules import TranscriptRules

        self.transcript_rules = TranscriptRules(vllm_config.model_config, self.req_states)
        self.logits_processors.append(self.transcript_rules)


@RULE_PATCHES.wraps(f"{_SAMPLER}.__call__")
def _suppress_at_start(original: Method, self: Any, logits: Any, input_batch: Any) -> Any:
    """As a logits processor, this would keep all of a request's steps from sampling in a graph."""
    if rules := getattr(self, "transcript_rules", None):
        rules.suppress_at_start(logits, input_batch)
    return original(self, logits, input_batch)


def _try_once(
    original: Method,
    generate: Any,
    prompt: Any,
    sampling_params: Any,
    request_id: str,
    vocab_size: int,
    **options: Any,
) -> Any:
    options.pop("long_form", None)
    return generate(prompt, sampling_params, request_id, **options)


if retries := compat.transcript_retries():
    RETRY_PATCHES.wraps(retries)(_try_once)
