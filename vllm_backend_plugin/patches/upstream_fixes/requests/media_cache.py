"""Keeps preprocessed images and sounds in the server's process alone."""

from typing import Any

from vllm_backend_plugin.patching import Method, PatchSet

CACHE_PATCHES = PatchSet(
    "vLLM notes an image as sent to the engine once it is preprocessed. If that request is then "
    "refused or dropped, the next one with the same image fails."
)


@CACHE_PATCHES.wraps("vllm.multimodal.cache.factories._get_cache_type")
def _always_send(original: Method, vllm_config: Any) -> Any:
    """Always sends media to the engine, as with several API servers. On a CPU that costs little."""
    kind = original(vllm_config)
    return "processor_only" if kind == "lru" else kind
