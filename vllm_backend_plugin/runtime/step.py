"""One step: a batch goes through the decoder, and for common requests through the sampler too.

The served model and the drafters all run their steps here.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from vllm.sequence import IntermediateTensors

from vllm_backend_models.batch import Batch
from vllm_backend_models.fused import FusedDecoder
from vllm_backend_models.rollback import DeferredUpdates
from vllm_backend_ops.hooks import Recorder
from vllm_backend_ops.registry import active_device
from vllm_backend_plugin.runtime.graphs import MOST_MIXED_TOKENS, Graphs
from vllm_backend_plugin.runtime.sampler import Sampler
from vllm_backend_plugin.runtime.uploads import Uploads


@dataclass(frozen=True, slots=True)
class StepRequest:
    """What a step needs to know beyond the tensors that vLLM passes to a model."""

    sampler: Sampler | None = None
    """The sampler, with its rows set for this batch. On the host, it runs only within a graph."""
    has_drafts: bool = False
    """Whether drafts are being verified, so that several tokens of a request are no prefill."""
    use_graph: bool = True
    prompt_lens: Tensor | None = None
    """Each request's prompt length, for the families that take their prompts whole."""


class StepResult(NamedTuple):
    hidden_states: Any
    """A tensor; or on an earlier stage, the host's `IntermediateTensors` for the next."""
    tokens: Tensor | None = None
    """The sampled tokens, on the host. Without them, the caller must sample from the states."""
    logits: Tensor | None = None
    """The logits that the tokens were drawn from. The next step overwrites them."""
    deferred: DeferredUpdates | None = None
    """After a step with drafts, the caller must commit these before it runs another."""
    tapped: Sequence[Tensor] = ()
    """The inputs of the tapped layers. The next step overwrites them."""


class Step:
    """Runs a model's steps, and replays a graph for those whose shape it has seen before."""

    def __init__(self, recorder: Recorder | None, taps: Sequence[int] = ()) -> None:
        """`taps` are the layers whose inputs each result must have, for a drafting head."""
        device, self._taps = active_device(), taps
        self._uploads = None if device.type == "cpu" else Uploads(device)
        # Even with no graphs, a device should keep its logits to itself.
        self._graphs = Graphs(recorder) if recorder or self._uploads else None

    def prepare(
        self, decoder: FusedDecoder, batch: Batch, sampler: Sampler | None = None
    ) -> tuple[Batch, dict[str, Tensor]]:
        """Returns the batch as the layers take it, and the sampler's inputs, on the device."""
        inputs = sampler.inputs() if sampler else {}
        if self._uploads:
            batch, inputs = self._uploads(batch, inputs)
        return decoder.prepare(batch), inputs

    def __call__(self, decoder: FusedDecoder, batch: Batch, request: StepRequest) -> StepResult:
        batch = replace(batch, prompt_lens=request.prompt_lens)
        batch, sampling = self.prepare(decoder, batch, request.sampler)

        def run(sampler: Sampler | None) -> StepResult:
            deferred = DeferredUpdates(decoder.rows) if request.has_drafts else None
            tapped: list[Tensor] = []
            forward = decoder.tapping(self._taps, tapped) if self._taps else decoder
            states: Any = forward(replace(batch, deferred=deferred))
            tokens, logits = sampler(states, sampling) if sampler else (None, None)
            return StepResult(states, tokens, logits, deferred, tapped)

        if not (self._graphs and _suits_a_graph(batch, request)):
            if not self._uploads:
                return run(None)
            # Or a prefill would take the logits of all the requests beside it to the host.
            return _taken(run(request.sampler if batch.replayable else None))
        sampler, pages = request.sampler, next(iter(batch.pages.values()))
        key = batch.positions.shape[-1], len(pages.seq_lens), sampler, sampler and sampler.rows
        return _taken(self._graphs.run(key, batch, partial(run, sampler)))

    def repeater(
        self, decoder: FusedDecoder, batch: Batch, sampler: Sampler
    ) -> Callable[[], Tensor]:
        """Returns a function that runs the last step again, on what its buffers then hold.

        That step must have sampled in a graph. The tokens last until the next step.
        """
        assert self._graphs
        run_again = self._graphs.run_last_again

        def repeat() -> Tensor:
            self.prepare(decoder, batch, sampler if self._uploads else None)
            return run_again().tokens

        return repeat


def _suits_a_graph(batch: Batch, request: StepRequest) -> bool:
    """Tells whether to record this step. Prefills have too many shapes, and would gain little."""
    if not (request.use_graph and batch.replayable):
        return False
    if next(iter(batch.pages.values())).max_query_len <= 1:
        return True
    has_images = any(each.mm_prefix_range_tensor is not None for each in batch.pages.values())
    return request.has_drafts and batch.positions.shape[-1] <= MOST_MIXED_TOKENS and not has_images


def _taken(result: StepResult) -> StepResult:
    tokens = None if result.tokens is None else result.tokens.to("cpu", copy=True)
    return result._replace(hidden_states=_copied(result.hidden_states), tokens=tokens)


def _copied(output: Any) -> Any:
    """Clones an output, since the next replay overwrites the memory that all graphs share."""
    if isinstance(output, IntermediateTensors):
        return IntermediateTensors({name: x.to("cpu", copy=True) for name, x in output.items()})
    return output.clone()
