"""The model runner that also verifies drafts, and asks a drafter for the next ones."""

from collections import Counter
from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.logger import init_logger
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.outputs import DraftTokenIds

from vllm_backend_errors import RefusalError
from vllm_backend_plugin.engine.runner import HostModelRunner
from vllm_backend_plugin.engine.speculation.budget import Budget, StepCosts
from vllm_backend_plugin.engine.speculation.drafter import Drafter, best_drafts
from vllm_backend_plugin.engine.speculation.head import HeadDrafter
from vllm_backend_plugin.engine.speculation.loading import load_drafters
from vllm_backend_plugin.engine.speculation.stepping import SteppingDrafter
from vllm_backend_plugin.runtime.step import Step, StepRequest
from vllm_backend_plugin.startup.speculation import drafting_of, has_recurrent_state

logger = init_logger(f"vllm.{__name__}")


class SpeculatingRunner(HostModelRunner):
    _drafters: Sequence[Drafter] = ()
    _head: HeadDrafter | None = None
    _pending_drafts: tuple[list[str], int] = [], 0
    """The requests that have just sampled, and the most drafts that the scheduler allows each."""
    _sampled: tuple[Any, np.ndarray] | None = None
    """The batch that has just been sampled, and how many of each request's drafts were wrong."""

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        self.structured_outputs_worker.mask_stride = 1 + self.vllm_config.num_speculative_tokens
        if not self.is_fused and drafting_of(self.vllm_config).is_by_default:
            logger.info("Speculation is off, because the model keeps vLLM's forward.")
            return
        if not self.is_fused and has_recurrent_state(self.model_config):
            raise RefusalError(
                "A recurrent state can be rolled back only on the fused decoder, and this model "
                "keeps vLLM's forward. Leave out --speculative-config."
            )
        self._drafters = load_drafters(self, self._new_recorder())
        if isinstance(head := self._drafters[-1], HeadDrafter):
            self._head, self._step = head, Step(self._new_recorder(), head.taps)

    def _stepping_drafters(self) -> list[SteppingDrafter]:
        return [each for each in self._drafters if isinstance(each, SteppingDrafter)]

    def own_share(self, cache_bytes: int) -> int:
        specs = [spec for each in self._stepping_drafters() for spec in each.cache.specs().values()]
        if not specs:
            return cache_bytes
        layers = self.get_kv_cache_layer_configs().values()
        # With several kinds of layer, a block serves as few layers as the rarest kind has.
        count = min(Counter(layer.manager_cls for layer in layers).values())
        own = count * min(_token_bytes(x.spec) for x in layers if isinstance(x.spec, AttentionSpec))
        return cache_bytes * own // (own + sum(map(_token_bytes, specs)))

    @torch.inference_mode()
    def warm_up(self) -> None:
        super().warm_up()
        most_rows = min(self.max_num_tokens, self.max_model_len)
        self._costs = StepCosts.measure(self._dummy_step, most_rows)
        for drafter in self._stepping_drafters():
            drafter.warm_up(self.kv_cache_config, self.block_tables)

    def _dummy_step(self, rows: int, replayed: bool) -> None:
        self._next_step = StepRequest(use_graph=replayed)
        # Equal tokens would all choose the same experts.
        hidden_states, _ = self._dummy_run(rows, randomize_inputs=True, num_active_loras=0)
        self.model.compute_logits(hidden_states)

    def add_requests(self, scheduler_output: Any) -> None:
        super().add_requests(scheduler_output)
        for new, drafter in product(scheduler_output.scheduled_new_reqs, self._drafters):
            drafter.add_request(self.req_states.req_id_to_index[new.req_id], new)

    def finish_requests(self, scheduler_output: Any) -> None:
        rows = self.req_states.req_id_to_index
        names = sorted(scheduler_output.finished_req_ids & rows.keys())  # Ranks must draft alike.
        for name, drafter in product(names, self._drafters):
            drafter.finish_request(rows[name])
        super().finish_requests(scheduler_output)

    def _lay_out(self, scheduler_output: Any, batch_req_state: Any) -> Any:
        """Puts each request's drafts after its last token, and asks for logits after each."""
        batch = super()._lay_out(scheduler_output, batch_req_state)
        self._pending_drafts = [], scheduler_output.num_spec_tokens_to_schedule
        if not (drafts := scheduler_output.scheduled_spec_decode_tokens):
            return batch
        tokens, ends = batch.input_ids.numpy(), batch.query_start_loc_np[1:]
        last_sampled, counts = self.req_states.last_sampled_tokens.numpy(), []
        for name, row, end in zip(batch.req_ids, batch.idx_mapping_np, ends, strict=True):
            counts.append(1 + len(own := drafts.get(name, [])))
            if own:
                tokens[end - counts[-1] : end] = last_sampled[row, 0], *own
        batch.cu_num_logits_np = starts = np.cumsum([0, *counts], dtype=np.int32)
        places = np.arange(starts[-1], dtype=np.int32) - starts[:-1].repeat(counts)
        batch.cu_num_logits, batch.expanded_local_pos = map(torch.from_numpy, (starts, places))
        batch.expanded_idx_mapping = torch.from_numpy(batch.idx_mapping_np.repeat(counts))
        batch.logits_indices = torch.from_numpy((ends - counts).repeat(counts) + places)
        return batch

    def sample(self, hidden_states: Tensor, input_batch: Any, grammar_output: Any) -> Any:
        output, sampled, _ = super().sample(hidden_states, input_batch, grammar_output)
        if len(input_batch.logits_indices) > input_batch.num_reqs:
            self._accept(output, input_batch)
            if deferred := self._last_step.deferred:
                deferred.commit(output.num_rejected)
        self._sampled = input_batch, output.num_rejected.numpy()
        names = [name for name, count in zip(input_batch.req_ids, sampled, strict=True) if count]
        # While a prompt is waiting, steps are full, and a draft would only take its place.
        self._pending_drafts = names, self._pending_drafts[1] * (len(names) == input_batch.num_reqs)
        return output, output.num_sampled, output.num_rejected

    def _accept(self, output: Any, batch: Any) -> None:
        """Verifies the drafts: keeps a request's samples through the first that differs."""
        starts, drawn = batch.cu_num_logits_np, output.sampled_token_ids.numpy()[:, 0]
        given = batch.input_ids.numpy()[batch.logits_indices.numpy()]
        counts, follows = np.diff(starts), np.append(False, given[1:] == drawn[:-1])
        if logits := getattr(self.sampler, "sampled_logits", None):
            # Where constraints allow no token, a request stops short, and fails in its next step.
            alive = np.ravel(logits) > -np.inf
            follows &= alive & np.roll(alive, 1)
            self.sampler.sampled_logits = [logits[first] for first in starts[:-1]]
        follows[starts[:-1]] = False
        breaks = np.append(np.flatnonzero(~follows), len(drawn))
        kept = breaks[np.searchsorted(breaks, starts[:-1], side="right")] - starts[:-1]
        rows = np.minimum(starts[:-1, None] + np.arange(counts.max()), len(drawn) - 1)
        output.sampled_token_ids = torch.from_numpy(drawn[rows])
        output.num_sampled = output.num_sampled * torch.from_numpy(kept)
        output.num_rejected = torch.from_numpy(counts - kept)
        if output.num_nans is not None:
            output.num_nans = torch.from_numpy(
                np.add.reduceat(output.num_nans.numpy(), starts[:-1])
            )

    @torch.inference_mode()
    def take_draft_token_ids(self) -> DraftTokenIds | None:
        (names, most), self._pending_drafts = self._pending_drafts, ([], 0)
        sampled, self._sampled = self._sampled, None
        # vLLM calls this after it has sent the step's tokens, so they do not wait for the head.
        if self._head and sampled:
            self._head.follow(*sampled, self._last_step)
        drafts = DraftTokenIds(names, self._propose(names, most)) if names and most else None
        if self._head:
            self._head.catch_up()
        return drafts

    def _propose(self, names: list[str], most: int) -> list[list[int]]:
        states = self.req_states
        rows = np.array([states.req_id_to_index[name] for name in names])
        lengths = states.total_len.numpy()[rows]
        room = np.minimum(states.max_seq_len[rows], self.max_model_len) - lengths - 1
        limits = np.clip(room, 0, most)
        if has_recurrent_state(self.model_config):
            # The prefix cache takes the state at the end of each block, so no step may pass one.
            block = self.cache_config.prefix_match_unit or self.cache_config.mamba_block_size
            limits = np.minimum(limits, -lengths % block)
        budget = Budget(self._costs, lengths, self.model_config.get_hidden_size())
        return best_drafts(self._drafters, rows, limits, budget)

    def shutdown(self) -> None:
        self._drafters, self._head = (), None
        super().shutdown()


def _token_bytes(spec: Any) -> int:
    return spec.page_size_bytes // spec.block_size
