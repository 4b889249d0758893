"""Takes a batch through the decoder, and for common requests through the head and sampler too."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor
from vllm.sequence import IntermediateTensors

from vllm_backend_models.batch import Batch
from vllm_backend_models.fused import FusedDecoder
from vllm_backend_ops.hooks import Recorder
from vllm_backend_plugin.runtime.graphs import MOST_MIXED_TOKENS, Graphs
from vllm_backend_plugin.runtime.sampler import Sampler


class Step:
    """vLLM calls the model with tensors alone, so the runner sets the rest here beforehand."""

    def __init__(self, recorder: Recorder | None) -> None:
        self._graphs = recorder and Graphs(recorder)
        self.prompt_lens: Tensor | None = None
        self.sampler: Sampler | None = None
        """If set, it is ready for this batch, and a recorded step includes it."""
        self.verifies = False
        """Tells whether the batch has drafts."""
        self.may_replay = True
        self.output: Any = None
        self.tokens: Tensor | None = None
        """What the latest step sampled, if it did."""

    def __call__(self, decoder: FusedDecoder, batch: Batch) -> Tensor | IntermediateTensors:
        sampler, batch = self.sampler, replace(batch, prompt_lens=self.prompt_lens)
        # They hold for one step, since vLLM runs its dummy steps without preparing them.
        self.sampler = self.prompt_lens = self.tokens = None
        verifies, self.verifies = self.verifies, False
        may_replay, self.may_replay = self.may_replay, True
        batch = decoder.prepare(batch)
        # Prefills come in too many shapes, and their kernels far outlast the Python between them.
        pages, size = next(iter(batch.pages.values())), batch.positions.shape[-1]
        verifies = verifies and all(e.mm_prefix_range_tensor is None for e in batch.pages.values())
        decodes = pages.max_query_len <= 1 or (verifies and size <= MOST_MIXED_TOKENS)
        if not (self._graphs and may_replay and batch.replayable and decodes):
            self.output = decoder(batch)
            return self.output
        sample: Callable[[Any], Tensor | None] = sampler or (lambda _: None)
        key = size, len(pages.seq_lens), sampler and sampler.rows
        output, tokens = self._graphs.run(key, batch, lambda: (y := decoder(batch), sample(y)))
        self.tokens = None if tokens is None else tokens.clone()
        if isinstance(output, Tensor):
            self.output = output.clone()
        else:
            self.output = IntermediateTensors({name: t.clone() for name, t in output.items()})
        return self.output
