"""Lets a server truncate the texts that it embeds or reranks, as sentence-transformers does."""

from typing import Any

from vllm_backend_plugin.patching import Method, PatchSet
from vllm_backend_plugin.settings import Settings

TRUNCATION_PATCHES = PatchSet(
    "vLLM truncates only where a request asks for it, which most clients cannot do."
)


@TRUNCATION_PATCHES.wraps("vllm.entrypoints.pooling.base.serving.PoolingBaseServing._init_ctx")
async def _truncate_by_default(
    original: Method, self: Any, io_processor: Any, request: Any, *args: Any, **kwargs: Any
) -> Any:
    # Cohere's requests have no such field, and truncate unless they say otherwise.
    is_silent = (
        "truncate_prompt_tokens" in type(request).model_fields.keys() - request.model_fields_set
    )
    if is_silent and Settings.among_others(self.vllm_config.additional_config).truncate_inputs:
        request.truncate_prompt_tokens = -1
    return await original(self, io_processor, request, *args, **kwargs)
