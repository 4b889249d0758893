"""The model runner that also verifies drafts, and asks a drafter for the next ones."""

from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.logger import init_logger
from vllm.v1.outputs import DraftTokenIds

from vllm_backend_errors import RefusalError
from vllm_backend_plugin.engine.runner import HostModelRunner
from vllm_backend_plugin.engine.speculation.budget import Budget, StepCosts
from vllm_backend_plugin.engine.speculation.draft_model import DraftModel
from vllm_backend_plugin.engine.speculation.draft_steps import DraftSteps
from vllm_backend_plugin.engine.speculation.drafter import Drafter
from vllm_backend_plugin.engine.speculation.lookup import PromptLookup
from vllm_backend_plugin.runtime.step import StepRequest
from vllm_backend_plugin.settings import Settings
from vllm_backend_plugin.startup.planning import prepare_weights
from vllm_backend_plugin.startup.speculation import (
    draft_config,
    has_draft_model,
    has_recurrent_state,
    is_by_default,
)

logger = init_logger(f"vllm.{__name__}")


class SpeculatingRunner(HostModelRunner):
    _draft_steps: DraftSteps | None = None
    _drafter: Drafter
    _is_drafting = True
    _pending_drafts: tuple[list[str], int] = [], 0
    """The requests that have just sampled, and the most drafts that the scheduler allows each."""

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        self.structured_outputs_worker.mask_stride = 1 + self.vllm_config.num_speculative_tokens
        if not self.is_fused and is_by_default(self.vllm_config):
            logger.info("Speculation is off, because the model keeps vLLM's forward.")
            self._is_drafting = False
        elif not self.is_fused and has_recurrent_state(self.model_config):
            raise RefusalError(
                "A recurrent state can be rolled back only on the fused decoder, and this model "
                "keeps vLLM's forward. Leave out --speculative-config."
            )
        if has_draft_model(self.vllm_config):
            prepare_weights(config := draft_config(self.vllm_config))
            chunk_tokens = Settings.parse(self.vllm_config.additional_config).mlp_chunk_tokens
            self._draft_steps = DraftSteps(config, self.sampler, self._new_recorder(), chunk_tokens)

    def own_share(self, cache_bytes: int) -> int:
        if self._draft_steps is None:
            return cache_bytes
        by_kind: Counter[type] = Counter()
        for layer in self.get_kv_cache_layer_configs().values():
            by_kind[layer.manager_cls] += _token_bytes(layer.spec)
        # With several kinds of layer, a block serves as few layers as the rarest kind has.
        own = min(by_kind.values())
        drafts = sum(map(_token_bytes, self._draft_steps.specs().values()))
        return cache_bytes * own // (own + drafts)

    @torch.inference_mode()
    def warm_up(self) -> None:
        super().warm_up()
        most_rows = min(self.max_num_tokens, self.max_model_len)
        self._costs = StepCosts.measure(self._dummy_step, most_rows)
        options, cache = self.vllm_config.speculative_config, self.kv_cache_config
        if (steps := self._draft_steps) is None:
            lengths = options.prompt_lookup_min, options.prompt_lookup_max
            self._drafter = PromptLookup(self.req_states, *lengths)
            return
        drafter = DraftModel(self.req_states, steps, self.block_tables, cache.kv_cache_groups)
        steps.allocate(cache.num_blocks, drafter.block_size)
        drafter.measure()
        self._drafter = drafter

    def _dummy_step(self, rows: int, replayed: bool) -> None:
        self._next_step = StepRequest(use_graph=replayed)
        # Equal tokens would all choose the same experts.
        hidden_states, _ = self._dummy_run(rows, randomize_inputs=True, num_active_loras=0)
        self.model.compute_logits(hidden_states)

    def add_requests(self, scheduler_output: Any) -> None:
        super().add_requests(scheduler_output)
        for new in scheduler_output.scheduled_new_reqs:
            self._drafter.forget(self.req_states.req_id_to_index[new.req_id])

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
        if not (names and most and self._is_drafting):
            return None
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
        return DraftTokenIds(names, self._drafter.propose(rows, limits, budget))

    def shutdown(self) -> None:
        self._draft_steps = None
        self.__dict__.pop("_drafter", None)
        super().shutdown()


def _token_bytes(spec: Any) -> int:
    return spec.page_size_bytes // spec.block_size
