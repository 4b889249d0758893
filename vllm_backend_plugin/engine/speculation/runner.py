"""The model runner that also verifies drafts, and asks a drafter for the next ones."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.logger import init_logger
from vllm.v1.outputs import DraftTokenIds

from vllm_backend_errors import RefusalError
from vllm_backend_models.batch import Batch
from vllm_backend_models.fused import FusedDecoder
from vllm_backend_plugin.engine.runner import HostModelRunner
from vllm_backend_plugin.engine.speculation.budget import StepCosts
from vllm_backend_plugin.engine.speculation.burst import Burst
from vllm_backend_plugin.engine.speculation.cache_share import crowds_out, served_share
from vllm_backend_plugin.engine.speculation.drafter import Drafter
from vllm_backend_plugin.engine.speculation.head import HeadDrafter
from vllm_backend_plugin.engine.speculation.loading import load_drafters
from vllm_backend_plugin.engine.speculation.planner import Planner
from vllm_backend_plugin.engine.speculation.stepping import SteppingDrafter
from vllm_backend_plugin.engine.speculation.verification import accept, lay_out
from vllm_backend_plugin.runtime.step import Step, StepRequest
from vllm_backend_plugin.startup.prefixes import has_disk_cache
from vllm_backend_plugin.startup.speculation import drafting_of, has_recurrent_state

logger = init_logger(f"vllm.{__name__}")


class SpeculatingRunner(HostModelRunner):
    _drafters: Sequence[Drafter] = ()
    _head: HeadDrafter | None = None
    _to_draft_for: Sequence[str] = ()
    _most_drafts = 0
    """The most drafts that the scheduler allows each request in the next step."""
    _sampled: tuple[Any, np.ndarray] | None = None
    """The batch that has just been sampled, and how many of each request's drafts were wrong."""
    _may_burst = False

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        self._commit_recorder = self._new_recorder()
        self._stop_tokens: dict[int, set[int]] = {}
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
        share = served_share(cache_bytes, layers, specs)
        if drafting_of(self.vllm_config).is_by_default and crowds_out(
            self.vllm_config, layers, share
        ):
            logger.warning("The MTP head is not used, as its KV cache would leave too little room.")
            self._drafters, self._head = self._drafters[:-1], None
            return cache_bytes
        return share

    @torch.inference_mode()
    def warm_up(self) -> None:
        super().warm_up()
        most_rows = min(self.max_num_tokens, self.max_model_len)
        costs = StepCosts.measure(self._dummy_step, most_rows)
        blocks = [group.block_size for group in self.kv_cache_config.kv_cache_groups]
        self._planner = Planner(self.vllm_config, self.req_states, blocks, self._drafters, costs)
        for drafter in self._stepping_drafters():
            drafter.warm_up(self.kv_cache_config, self.block_tables)
        if self._head and has_disk_cache(self.vllm_config):
            get_kv_transfer_group().add_caches(self._head.cache.group, self._head.cache.tensors)

    def _dummy_step(self, rows: int, replayed: bool) -> None:
        self._next_step = StepRequest(use_graph=replayed)
        # Equal tokens would all choose the same experts.
        hidden_states, _ = self._dummy_run(rows, randomize_inputs=True, num_active_loras=0)
        self.model.compute_logits(hidden_states)

    def add_requests(self, scheduler_output: Any) -> None:
        super().add_requests(scheduler_output)
        for new in scheduler_output.scheduled_new_reqs:
            row = self.req_states.req_id_to_index[new.req_id]
            self._stop_tokens[row] = new.sampling_params.all_stop_token_ids
            for drafter in self._drafters:
                drafter.add_request(row, new)

    def update_requests(self, scheduler_output: Any) -> None:
        super().update_requests(scheduler_output)
        if self._head and (copies := scheduler_output.kv_cache_block_copies):
            self._head.cache.copy_blocks(copies)

    def finish_requests(self, scheduler_output: Any) -> None:
        rows = self.req_states.req_id_to_index
        names = sorted(scheduler_output.finished_req_ids & rows.keys())  # Ranks must draft alike.
        for name, drafter in product(names, self._drafters):
            drafter.finish_request(rows[name])
        super().finish_requests(scheduler_output)

    def _lay_out(self, scheduler_output: Any, batch_req_state: Any) -> Any:
        batch = super()._lay_out(scheduler_output, batch_req_state)
        self._most_drafts = scheduler_output.num_spec_tokens_to_schedule
        # A drafter that takes steps needs the states of each step, and drafts after most.
        self._may_burst = scheduler_output.may_burst and not self._stepping_drafters()
        if drafts := scheduler_output.scheduled_spec_decode_tokens:
            lay_out(batch, drafts, self.req_states)
        return batch

    def _run_step(self, decoder: FusedDecoder, batch: Batch) -> Any:
        self._last_inputs = decoder, batch, self._next_step
        return super()._run_step(decoder, batch)

    @torch.inference_mode()
    def sample_tokens(self, grammar_output: Any) -> Any:
        output = super().sample_tokens(grammar_output)
        # A step that has sampled in its graph has only requests that need no more than that.
        if output and self._may_burst and self._last_step.tokens is not None:
            self._burst(output.req_ids, output.sampled_token_ids)
        return output

    def _burst(self, names: list[str], sampled: list[list[int]]) -> None:
        """Adds tokens to `sampled`, until a request ends, fills a block, or has drafts."""
        _, batch, request = self._last_inputs
        if not (all(sampled) and Burst.suits(batch, request)):
            return
        rows, planner = self._rows(names), self._planner
        budget, limits = planner.budget(rows), planner.limits(rows, self._most_drafts)
        if not (steps := planner.burst_steps(rows, budget)):
            return
        burst = Burst(self._step, *self._last_inputs, self.block_tables, self.req_states, rows)
        pairs = [(own, self._stop_tokens[row]) for own, row in zip(sampled, rows, strict=True)]
        for _ in range(steps):
            has_stopped = any(own[-1] in stop_tokens for own, stop_tokens in pairs)
            if has_stopped or planner.has_drafts(rows, limits, budget):
                return
            for own, token in zip(sampled, burst.step(), strict=True):
                own.append(token)

    def _rows(self, names: list[str]) -> np.ndarray:
        return np.array([self.req_states.req_id_to_index[name] for name in names])

    def sample(self, hidden_states: Tensor, input_batch: Any, grammar_output: Any) -> Any:
        output, sampled, _ = super().sample(hidden_states, input_batch, grammar_output)
        if len(input_batch.logits_indices) > input_batch.num_reqs:
            accept(output, input_batch, self.sampler)
            if deferred := self._last_step.deferred:
                deferred.commit(output.num_rejected, self._commit_recorder)
        self._sampled = input_batch, output.num_rejected.numpy()
        names = [name for name, count in zip(input_batch.req_ids, sampled, strict=True) if count]
        # While a prompt is waiting, steps are full, and a draft would only take its place.
        self._to_draft_for = names if len(names) == input_batch.num_reqs else []
        return output, output.num_sampled, output.num_rejected

    @torch.inference_mode()
    def take_draft_token_ids(self) -> DraftTokenIds | None:
        names, most, self._to_draft_for = list(self._to_draft_for), self._most_drafts, ()
        sampled, self._sampled = self._sampled, None
        # vLLM calls this after it has sent the step's tokens, so they do not wait for the head.
        if self._head and sampled:
            self._head.follow(*sampled, self._last_step)
        drafts = None
        if names and most:
            rows, planner = self._rows(names), self._planner
            tokens = planner.drafts(rows, planner.limits(rows, most), planner.budget(rows))
            drafts = DraftTokenIds(names, tokens)
        if self._head:
            self._head.catch_up()
        return drafts

    def shutdown(self) -> None:
        self._drafters, self._head = (), None
        for name in ("_planner", "_last_inputs"):  # They hold the weights.
            self.__dict__.pop(name, None)
        super().shutdown()
