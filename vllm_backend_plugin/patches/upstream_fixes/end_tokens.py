"""Makes all of a model's EOS tokens stop a reply, also when the engine runs in-process."""

from typing import Any

from vllm_backend_plugin.patching import Method, PatchSet

END_TOKEN_PATCHES = PatchSet(
    "vLLM adds a model's further end tokens to a request's list, but its scheduler reads a set "
    "that is made again only when the request passes to another process."
)


@END_TOKEN_PATCHES.wraps("vllm.sampling_params.SamplingParams.update_from_generation_config")
def _refresh_stop_tokens(original: Method, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    self._stop_token_ids_set = frozenset(self.stop_token_ids or ())
