"""Keeps an error in processing one request's output from ending the other requests."""

from typing import Any

import torch
from vllm.logger import init_logger

from vllm_backend_plugin import compat
from vllm_backend_plugin.patching import Method, PatchSet

logger = init_logger(f"vllm.{__name__}")

OUTPUT_PATCHES = PatchSet("In vLLM, an exception while one output is processed ends the server.")
PADDING_PATCHES = PatchSet("vLLM 0.35 takes the text of a token that the tokenizer does not have.")


@OUTPUT_PATCHES.wraps("vllm.v1.engine.output_processor.OutputProcessor.process_outputs")
def _process_each_alone(
    original: Method, self: Any, engine_core_outputs: list[Any], *args: Any, **options: Any
) -> Any:
    processed = original(self, [], *args, **options)
    for index, output in enumerate(engine_core_outputs):
        state = self.request_states.get(output.request_id)
        try:
            own = original(self, [output], *args, **compat.for_output(options, index))
        except Exception as error:
            logger.exception("The output of request %s could not be processed.", output.request_id)
            message = f"The output could not be processed: {error!r}. The log has the traceback."
            processed.request_outputs += _fail_request(self, state, message)
            processed.reqs_to_abort.append(output.request_id)
        else:
            processed.request_outputs += own.request_outputs
            processed.reqs_to_abort += own.reqs_to_abort
    return processed


def _fail_request(processor: Any, state: Any, message: str) -> list[Any]:
    """Fails one request. A server answers with a 500, and `LLM` gets the returned output."""
    from vllm.outputs import RequestError
    from vllm.v1.engine import FinishReason
    from vllm.v1.engine.detokenizer import IncrementalDetokenizer

    error, last = RequestError(code="internal_error", message=message), None
    if state.queue is not None:
        state.queue.put(error.to_exception())
    elif state.detokenizer is None:
        last = state.make_request_output([], torch.empty(0), FinishReason.ERROR, None, error=error)
    else:
        state.detokenizer = IncrementalDetokenizer()  # It gives no text, so it cannot fail again.
        last = state.make_request_output([], None, FinishReason.ERROR, message)
    if processor.has_request(state.request_id):
        processor._finish_request(state)
        processor.lora_states.request_finished(state.request_id, state.lora_name)
    return [last] if last else []


@PADDING_PATCHES.wraps("vllm.tokenizers.detokenizer_utils._restore_leading_spaces")
def _give_padding_no_text(original: Method, raw_token: str | None, *args: Any) -> str:
    """Gives no text to a padding row, which the tokenizer lacks but the model may sample."""
    return original(raw_token or "", *args)
