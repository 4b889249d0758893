"""Ends one request with an error, from inside the engine, while the others carry on."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from vllm.logger import init_logger

from vllm_backend_plugin.patching import Method, PatchSet

logger = init_logger(f"vllm.{__name__}")

FAILURE_PATCHES = PatchSet(
    "vLLM samples token 0 where a request's constraints allow none, and a worker has no way to "
    "fail one request."
)
_RUNNER = "vllm.v1.worker.cpu.standalone_model_runner.StandaloneCPUModelRunner"
_NO_TOKEN = -1
"""What the runner tells the scheduler when every token is ruled out."""

# For each scheduler, the failures that its next step will report, with the client of each.
_unreported: WeakKeyDictionary[Any, list[tuple[int, Any]]] = WeakKeyDictionary()


def fail_request(scheduler: Any, request_id: str, message: str) -> None:
    """A server answers with a 400. `LLM` gives the message as the output's `stop_reason`."""
    from vllm.v1.engine import EngineCoreOutput
    from vllm.v1.request import RequestStatus

    for request in scheduler.finish_requests(request_id, RequestStatus.FINISHED_ERROR):
        output = EngineCoreOutput(
            request_id=request_id,
            new_token_ids=[],
            pooling_output=torch.empty(0) if request.pooling_params else None,
            finish_reason=request.get_finished_reason(),
            events=request.take_events(),
        )
        _explain(output, message)
        _unreported.setdefault(scheduler, []).append((request.client_index, output))


def _explain(output: Any, message: str) -> None:
    from vllm.outputs import RequestError

    logger.warning("Request %s failed: %s", output.request_id, message)
    output.stop_reason = message
    output.error = RequestError(code="validation_error", message=message)


@FAILURE_PATCHES.wraps("vllm.v1.worker.cpu.sampler.CPUSampler.sample")
def _note_dead_ends(original: Method, self: Any, *args: Any, **kwargs: Any) -> Any:
    tokens, logits = original(self, *args, **kwargs)
    self.sampled_logits = logits.gather(1, tokens.view(-1, 1)).tolist()
    return tokens, logits


@FAILURE_PATCHES.wraps(f"{_RUNNER}.sample_tokens")
def _mark_dead_ends(original: Method, self: Any, grammar_output: Any) -> Any:
    """The mark is no index, so only the scheduler sees it, and none of the runner's tables."""
    step = original(self, grammar_output)
    # A step that sampled inside its graph has left none, and had no constraints.
    if step is not None and (logits := getattr(self.sampler, "sampled_logits", None)):
        self.sampler.sampled_logits = None
        for tokens, (logit,) in zip(step.sampled_token_ids, logits, strict=False):
            if tokens and logit == -torch.inf:
                tokens[0] = _NO_TOKEN
    return step


@FAILURE_PATCHES.wraps("vllm.v1.core.sched.scheduler.Scheduler.update_from_output")
def _report_failures(
    original: Method, self: Any, scheduler_output: Any, model_runner_output: Any
) -> Any:
    from vllm.v1.engine import EngineCoreOutputs, FinishReason

    step = model_runner_output
    for request_id, tokens in zip(step.req_ids, step.sampled_token_ids or (), strict=False):
        if _NO_TOKEN in tokens and (request := self.requests.get(request_id)):
            fail_request(self, request_id, _describe_dead_end(request))
    outputs = original(self, scheduler_output, step)
    if scheduler_output.has_structured_output_requests:
        for output in (each for batch in outputs.values() for each in batch.outputs):
            # Only a grammar that rejects its own choice ends a request with both of these.
            if output.finish_reason == FinishReason.ERROR and output.new_token_ids:
                _explain(output, "The grammar of structured_outputs is stuck. Simplify it.")
    for client, failure in _unreported.pop(self, ()):
        outputs.setdefault(client, EngineCoreOutputs()).outputs.append(failure)
    return outputs


def _describe_dead_end(request: Any) -> str:
    params, generated = request.sampling_params, request.num_output_tokens
    in_force = {
        "allowed_token_ids": params.allowed_token_ids,
        "bad_words": params.bad_words,
        "logit_bias": -torch.inf in (params.logit_bias or {}).values(),
        "min_tokens": generated < params.min_tokens,
        "structured_outputs": params.structured_outputs,
    }
    names = " and ".join(name for name, value in in_force.items() if value) or "the model"
    return (
        f"After {generated} generated tokens, every token is ruled out by {names}. "
        "Loosen the request's constraints."
    )
