"""A draft model's steps, which run on the fused decoder with no scheduler or runner of vLLM's."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.model_loader import get_model
from vllm.v1.worker.cpu.attn_utils import get_kv_cache_layer_configs, get_shared_kv_cache_layers

from vllm_backend_errors import RefusalError
from vllm_backend_models.batch import Batch, Pages
from vllm_backend_models.bind import bind, find_decoder
from vllm_backend_models.families import state_divisor
from vllm_backend_models.roles import Binder, NotExpressibleError
from vllm_backend_ops import ops
from vllm_backend_ops.hooks import Recorder
from vllm_backend_plugin.runtime.sampler import Sampler
from vllm_backend_plugin.runtime.step import Step, StepRequest
from vllm_backend_plugin.system.pages import untouched_memory


class Run(NamedTuple):
    """A request's tokens so far, of which a step takes those from `start` on."""

    row: int
    start: int
    tokens: np.ndarray
    blocks: np.ndarray


class DraftSteps:
    def __init__(
        self, config: VllmConfig, sampler: Any, recorder: Recorder | None, chunk_tokens: int
    ) -> None:
        """Loads the draft model. It samples with the served `sampler`'s settings and seeds."""
        self.config, model_config, steps = config, config.model_config, config.scheduler_config
        self.most_tokens, self.most_requests = steps.max_num_batched_tokens, steps.max_num_seqs
        # The served model may have more rows, as padding. Any token can stand in for those.
        self._last_token = model_config.get_vocab_size() - 1
        with set_current_vllm_config(config):
            self.model = get_model(vllm_config=config)
        try:
            family, decoder = find_decoder(self.model, model_config)
            binder = Binder(decoder, model_config.max_model_len, self.most_tokens, chunk_tokens)
            self._decoder = bind(binder, family, model_config.hf_text_config)
        except NotExpressibleError as cause:
            message = f"{model_config.model} cannot be a draft, because {cause}. Choose another."
            raise RefusalError(message) from None
        divisor = state_divisor(model_config.hf_config)
        self._sampler = Sampler(sampler, self.model.compute_logits, self.most_requests, divisor)
        self._step = Step(recorder)
        self._layers = config.compilation_config.static_forward_context

    def specs(self) -> dict[str, Any]:
        return {name: each.spec for name, each in get_kv_cache_layer_configs(self.config).items()}

    def allocate(self, blocks: int, block_size: int) -> None:
        """Makes a cache with the served model's blocks, and the buffers that graphs read."""
        for name, spec in self.specs().items():
            shape = torch.Size([blocks, spec.num_heads, block_size, spec.state_content_size_bytes])
            memory = untouched_memory(shape.numel())
            self._layers[name].kv_cache = memory.view(shape).view(spec.dtype)
        for name, owner in get_shared_kv_cache_layers(self.config).items():
            self._layers[name].kv_cache = self._layers[owner].kv_cache
        self._block_size = block_size
        width = -(-self.config.model_config.max_model_len // block_size)
        self._slot_hashes = np.zeros((blocks, block_size), np.int64)
        self._multipliers = np.random.default_rng(0).integers(2**62, size=width * block_size)
        self._tokens = np.zeros(self.most_tokens, np.int32)
        self._positions, self._slots = np.zeros((2, self.most_tokens), np.int64)
        self._starts, self._lengths = np.zeros((2, self.most_requests + 1), np.int32)
        self._table = np.zeros((self.most_requests, width), np.int32)

    def first_missing(self, tokens: np.ndarray, blocks: np.ndarray, first: int) -> int:
        """Returns the first position from `first` on that the cache lacks, or else the last.

        So the draft follows prefix caching, preemption and rejections without being told of them.
        """
        cached = self._slot_hashes[blocks].ravel()[first : len(tokens)]
        differs = cached != self._hashes(tokens)[first:]
        differs[-1] = True
        return first + int(differs.argmax())

    def _hashes(self, tokens: np.ndarray) -> np.ndarray:
        """Returns a hash of each prefix of `tokens`."""
        return np.cumsum((tokens + 1) * self._multipliers[: len(tokens)])

    def __call__(self, runs: Sequence[Run]) -> tuple[np.ndarray, np.ndarray]:
        """Returns the token that is drawn after each run, and its probability."""
        batch = self._build_batch(runs)
        if self.config.model_config.uses_mrope:  # Text has the same position on every axis.
            batch = replace(batch, positions=batch.positions.expand(3, -1))
        last = self._starts[1 : len(runs) + 1] - 1
        self._sampler.set_rows(np.array([run.row for run in runs]), last, self._positions[last])
        request = StepRequest(self._sampler, has_drafts=True)
        hidden_states, tokens, logits, _ = self._step(self._decoder, batch, request)
        if tokens is None or logits is None:
            tokens, logits = self._sampler(hidden_states)
        logprobs = ops.token_logprobs(logits, tokens[:, None])
        return tokens.numpy(), np.exp(logprobs.numpy()[:, 0])

    def _build_batch(self, runs: Sequence[Run]) -> Batch:
        starts = [0, *accumulate(len(run.tokens) - run.start for run in runs)]
        for index, run in enumerate(runs):
            own, end = slice(starts[index], starts[index + 1]), len(run.tokens)
            self._tokens[own] = np.minimum(run.tokens[run.start :], self._last_token)
            self._positions[own] = np.arange(run.start, end)
            blocks, offsets = np.divmod(self._positions[own], self._block_size)
            self._slots[own] = run.blocks[blocks].astype(np.int64) * self._block_size + offsets
            self._slot_hashes.ravel()[self._slots[own]] = self._hashes(run.tokens)[run.start :]
            self._table[index, : blocks[-1] + 1] = run.blocks[: blocks[-1] + 1]
            self._lengths[index] = end
        size, count = starts[-1], len(runs)
        self._starts[: count + 1] = starts
        paging = self._slots[:size], self._table[:count], self._starts[: count + 1]
        slots, table, query_starts = map(torch.from_numpy, paging)
        longest = max(len(run.tokens) - run.start for run in runs)
        pages = Pages(slots, table, query_starts, torch.from_numpy(self._lengths[:count]), longest)
        tokens, positions = map(torch.from_numpy, (self._tokens[:size], self._positions[:size]))
        return Batch(tokens, positions, None, None, dict.fromkeys(self._layers, pages))
