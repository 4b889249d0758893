"""Tells a client of the Responses API why an earlier response cannot be continued."""

from typing import Any

from vllm_backend_plugin.patching import Method, PatchSet

STORE_PATCHES = PatchSet(
    "vLLM ignores `store` by default, and then says only that the response was not found."
)
_SERVING = "vllm.entrypoints.openai.responses.serving.OpenAIServingResponses"


@STORE_PATCHES.wraps(f"{_SERVING}._make_not_found_error")
def _explain(original: Method, self: Any, response_id: str) -> Any:
    response = original(self, response_id)
    if not self.enable_store:
        response.error.message += (
            " This server stores no responses. Send the whole conversation as `input`, or start "
            "the server with VLLM_ENABLE_RESPONSES_API_STORE=1."
        )
    return response
