"""Transcribes each sound in one try, so that the same sound gives the same words."""

from typing import Any

from vllm_backend_plugin import compat
from vllm_backend_plugin.patching import Method, PatchSet

RETRY_PATCHES = PatchSet(
    "vLLM draws an unsure transcript again at random, but not in a stream, so the formats differ."
)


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
