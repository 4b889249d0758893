"""The vLLM releases that we support, and every difference between them that we must know.

Each shim names the last release that needs it. It goes when that release does.
"""

from collections.abc import Callable
from importlib.metadata import version
from typing import Any

VLLM_RELEASES = "0.35", "0.36"


def installed_release() -> str:
    return ".".join(version("vllm").split(".")[:2])


def as_apply_top_k_top_p(function: Callable[[Any, Any, Any], Any]) -> Callable[..., Any]:
    """Gives `function` the signature of vLLM's. Until 0.35, that has a hint which we ignore."""

    def with_hint(logits: Any, k: Any, p: Any, has_topp_only_rows: bool = True) -> Any:
        return function(logits, k, p)

    return with_hint if installed_release() == "0.35" else function


def awaits_overflow(queue: Any) -> bool:
    """Tells whether a `MessageQueue` has begun a message too large for its shared memory.

    The rest then comes over its socket. Until 0.35, a queue never stops halfway.
    """
    return getattr(queue, "_pending_overflow", False)


def for_output(options: dict[str, Any], index: int) -> dict[str, Any]:
    """Fits the keywords of `process_outputs` to one of its outputs, processed alone.

    They say where its packed log-probabilities lie. Until 0.35, each output holds its own.
    """
    if options.get("packed_logprobs") is None:
        return options
    return options | {"first_output_idx": options.get("first_output_idx", 0) + index}


def transcript_retries() -> str | None:
    """Names the function that draws a bad transcript again. Until 0.35, there is none."""
    module = "vllm.entrypoints.speech_to_text.base.temperature_fallback"
    return None if installed_release() == "0.35" else f"{module}.generate_with_temperature_fallback"
