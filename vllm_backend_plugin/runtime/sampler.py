"""The head and the sampler of common requests, as ops alone, so that a graph can hold them.

It draws the very tokens that vLLM's sampler does on our ops, which serves all other requests.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm import SamplingParams
from vllm.v1.worker.cpu.sampler import CPUSampler

from vllm_backend_ops import ops
from vllm_backend_ops.registry import active_device

_SETTINGS = "temperature", "top_k", "top_p", "min_p", "seeds"

Head = Callable[[Tensor], Tensor]


def masked_head(head: Head, token_ids: Tensor, vocabulary: int) -> Head:
    """Returns a head that gives -inf for `token_ids`, and leaves the other logits as they are."""
    mask = torch.zeros(vocabulary, dtype=torch.float32).index_fill_(0, token_ids, -torch.inf)
    mask = mask.to(active_device())

    def masked(hidden_states: Tensor) -> Tensor:
        logits = head(hidden_states)
        return ops.scaled_add(logits, 1.0, mask.expand_as(logits))

    return masked


class Sampler:
    def __init__(self, general: CPUSampler, head: Head, most_rows: int, divisor: float) -> None:
        """Reads each request's settings from vLLM's `general` sampler.

        The decoder's states are divided by `divisor` before they reach the head.
        """
        divisors = torch.full([most_rows], divisor, dtype=torch.float32, device=active_device())
        self._divisors = None if divisor == 1 else divisors
        self._general, self._head, self.rows, self.most_rows = general, head, 0, most_rows
        states = general.sampling_states
        self._common = np.zeros(states.max_num_reqs, dtype=bool)
        # These have an entry for each row of logits, and stay in place from step to step.
        kinds = {name: getattr(states, f"{name}_np").dtype for name in _SETTINGS}
        kinds |= {"is_random": np.float32, "hidden_rows": np.int32, "positions": np.int64}
        self._buffers = {name: np.zeros(most_rows, kind) for name, kind in kinds.items()}
        self._inputs: dict[int, dict[str, Tensor]] = {}

    @staticmethod
    def can_replace(general: Any) -> bool:
        """Tells whether the engine asks nothing more of its sampler than tokens."""
        return type(general) is CPUSampler and not (
            general.compute_nans or general.return_sampling_mask or general.trace_replay_state
        )

    def add_request(self, index: int, params: SamplingParams) -> None:
        general = self._general
        processors = *general.logits_processors, general.thinking_budget_state
        # Each tells whether it has work to do only as it is given the request, which it has been.
        processed = any(processor.add_request(index, params) for processor in processors)
        scored = general.get_logprobs_dims(np.array([index])) is not None
        self._common[index] = not (processed or scored or params.structured_outputs)

    def prepare(self, batch: Any) -> bool:
        """Takes in vLLM's `InputBatch`, and tells whether all its requests are common."""
        requests, hidden_rows = batch.expanded_idx_mapping.numpy(), batch.logits_indices.numpy()
        if common := bool(self._common[requests].all()):
            self.set_rows(requests, hidden_rows, batch.positions.numpy()[hidden_rows])
        return common

    def set_rows(
        self, requests: np.ndarray, hidden_rows: np.ndarray, positions: np.ndarray
    ) -> None:
        """Sets the request, hidden row and position of each token to sample."""
        self.rows, buffers = (rows := len(requests)), self._buffers
        for name in _SETTINGS:
            buffers[name][:rows] = getattr(self._general.sampling_states, f"{name}_np")[requests]
        buffers["is_random"][:rows] = buffers["temperature"][:rows] > 0
        buffers["hidden_rows"][:rows], buffers["positions"][:rows] = hidden_rows, positions

    @property
    def positions(self) -> np.ndarray:
        """The positions that `set_rows` has set. Changing them changes the next draw."""
        return self._buffers["positions"][: self.rows]

    def inputs(self) -> dict[str, Tensor]:
        """Returns views of what `set_rows` has set, on the host."""
        if self.rows not in self._inputs:
            views = {name: torch.from_numpy(x[: self.rows]) for name, x in self._buffers.items()}
            self._inputs[self.rows] = views
        return self._inputs[self.rows]

    def __call__(self, hidden_states: Tensor, own: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Returns the tokens, and their logits. `own` are its `inputs`, on the device."""
        states = ops.embedding(own["hidden_rows"], hidden_states)
        if self._divisors is not None:  # This op divides, where a product would round otherwise.
            ops.apply_temperature(states, self._divisors[: self.rows])
        logits = self._head(states)
        ops.apply_temperature(logits, own["temperature"])
        ops.filter_logits(logits, own["top_k"], own["top_p"], own["min_p"])
        return ops.sample(logits, own["is_random"], own["seeds"], own["positions"]), logits
