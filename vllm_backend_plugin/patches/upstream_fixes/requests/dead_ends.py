"""Notes the requests whose constraints have ruled out every token, so that they can be failed."""

from typing import Any

from vllm_backend_plugin.patching import Method, PatchSet

DEAD_END_PATCHES = PatchSet(
    "vLLM samples token 0 where a request's constraints allow none.", "worker"
)


@DEAD_END_PATCHES.wraps("vllm.v1.worker.cpu.sampler.CPUSampler.sample")
def _keep_sampled_logits(original: Method, self: Any, *args: Any, **kwargs: Any) -> Any:
    """Leaves each sampled token's logit for the runner. At a dead end, that is -inf."""
    tokens, logits = original(self, *args, **kwargs)
    self.sampled_logits = logits.gather(1, tokens.view(-1, 1)).tolist()
    return tokens, logits
