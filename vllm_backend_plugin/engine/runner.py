"""vLLM's own CPU model runner, with the fused decoder's step inside it."""

import pkgutil
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.worker.cpu.encoder_cache import EncoderCache
from vllm.v1.worker.cpu.sampler import SamplerOutput
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner

from vllm_backend_models.batch import Batch
from vllm_backend_models.families import find_family, state_divisor
from vllm_backend_models.fused import FusedDecoder
from vllm_backend_models.layers.checks import check_layers
from vllm_backend_ops.registry import Backend
from vllm_backend_plugin import patching
from vllm_backend_plugin.engine.distributed.stages import NoBroadcast, take_sampled_tokens
from vllm_backend_plugin.engine.scheduler import NO_TOKEN
from vllm_backend_plugin.runtime.install import install
from vllm_backend_plugin.runtime.lora import ready_for_lora
from vllm_backend_plugin.runtime.media import try_encoders
from vllm_backend_plugin.runtime.pooler import install_pooler
from vllm_backend_plugin.runtime.sampler import Head, Sampler, masked_head
from vllm_backend_plugin.runtime.step import Step, StepRequest, StepResult
from vllm_backend_plugin.runtime.tower_forward import patch_tower
from vllm_backend_plugin.settings import Settings
from vllm_backend_plugin.startup.invariance import require_invariance
from vllm_backend_plugin.startup.scheduling import needs_whole_images
from vllm_backend_plugin.system.heap import reusing_memory

_LARGE_STEP_VALUES = 1 << 21
"""From so many hidden values on, a layer's activations are too large for glibc to keep."""


class HostModelRunner(StandaloneCPUModelRunner):
    def __init__(self, vllm_config: VllmConfig, device: torch.device, backend: Backend) -> None:
        super().__init__(vllm_config, device)
        self.pp_handler = NoBroadcast()
        if not self.is_first_pp_rank and needs_whole_images(self.model_config):
            self.encoder_cache = EncoderCache()  # It tells a later stage where the images lie.
        eager = self.model_config.enforce_eager
        self._new_recorder = (lambda: None) if eager else backend.new_recorder
        self._step = Step(self._new_recorder())
        # vLLM passes a model only tensors, so a step's request and its result are kept here.
        self._next_step, self._last_step = StepRequest(), StepResult(None)
        self._common_sampler: Sampler | None = None
        self._most_logit_rows = self.max_num_reqs * (1 + vllm_config.num_speculative_tokens)
        self._patches: tuple[patching.Patch, ...] = ()
        self._family = find_family(self.model_config.hf_config)

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        check_layers(self.model, self.model_config)
        if self.is_pooling_model:
            install_pooler(self.model, self.model_config)
        chunk_tokens = Settings.parse(self.vllm_config.additional_config).mlp_chunk_tokens
        self._patches = install(self.model, self.vllm_config, chunk_tokens, self._run_step)
        self.is_fused = bool(self._patches)
        require_invariance(self.model_config, fused=self.is_fused)
        self._patches += patch_tower(self.model, self.model_config, chunk_tokens)
        if self.sampler and self._family and self._family.sampling_rules:
            rules = pkgutil.resolve_name(self._family.sampling_rules)
            self.sampler.family_rules = rules(self.model_config, self.req_states)
            self.sampler.logits_processors.append(self.sampler.family_rules)
        if not self.is_first_pp_rank:
            self.intermediate_tensors = self.model.make_empty_intermediate_tensors(
                batch_size=self.max_num_tokens, dtype=self.dtype, device=self.device
            )

    def load_lora_model(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        with ready_for_lora(model, self.vllm_config.lora_config):
            return super().load_lora_model(model, *args, **kwargs)

    def own_share(self, cache_bytes: int) -> int:
        """Returns how much of the KV cache's memory is the served model's."""
        return cache_bytes

    @torch.inference_mode()
    def warm_up(self) -> None:
        """Runs one token, so that a model which our ops cannot serve fails before any request."""
        if self.supports_mm_inputs and self.is_first_pp_rank:
            try_encoders(self.model_config, self.model_state.encoder_runner)
        hidden_states, last = self._dummy_run(1, uniform_decode=True)
        if hidden_states is None or self.is_pooling_model:
            return
        self._dummy_sampler_run(last)
        # An outer forward that we do not know may have changed the decoder's states.
        divisor = state_divisor(self.model_config.hf_config)
        if self.is_fused and (divisor != 1 or hidden_states is self._last_step.hidden_states):
            self._common_sampler = self._sampler_for_steps(last, divisor)

    def _sampler_for_steps(self, states: Tensor, divisor: float) -> Sampler | None:
        if not (Sampler.can_replace(self.sampler) and (head := self._head_for_steps(states))):
            return None
        if self.masked_token_ids is not None:
            head = masked_head(head, self.masked_token_ids, head(states).shape[-1])
        return Sampler(self.sampler, head, self._most_logit_rows, divisor)

    def _head_for_steps(self, states: Tensor) -> Head | None:
        """Returns the head, if it runs on our ops alone, so that a graph can hold it."""
        head, recorder = self.model.compute_logits, self._new_recorder()
        return head if recorder and not recorder.record(lambda: head(states)).obstacle else None

    def add_requests(self, scheduler_output: Any) -> None:
        super().add_requests(scheduler_output)
        if self._common_sampler:
            for new in scheduler_output.scheduled_new_reqs:
                index = self.req_states.req_id_to_index[new.req_id]
                self._common_sampler.add_request(index, new.sampling_params)

    def prepare_inputs(self, *args: Any, **kwargs: Any) -> Any:
        batch, sampler = self._lay_out(*args, **kwargs), self._common_sampler
        whole = self._family and self._family.prompts.whole
        self._next_step = StepRequest(
            sampler if sampler and sampler.prepare(batch) else None,
            has_drafts=len(batch.logits_indices) > batch.num_reqs,
            prompt_lens=self.req_states.prompt_len[batch.idx_mapping] if whole else None,
        )
        return batch

    def _lay_out(self, scheduler_output: Any, batch_req_state: Any) -> Any:
        return super().prepare_inputs(scheduler_output, batch_req_state)

    def _run_step(self, decoder: FusedDecoder, batch: Batch) -> Any:
        # A request holds for one step, since vLLM runs its dummy steps without preparing them.
        request, self._next_step = self._next_step, StepRequest()
        size = len(batch.positions) * self.model_config.get_hidden_size()
        with reusing_memory() if size >= _LARGE_STEP_VALUES else nullcontext():
            self._last_step = self._step(decoder, batch, request)
        return self._last_step.hidden_states

    def sample(self, hidden_states: Tensor, input_batch: Any, grammar_output: Any) -> Any:
        if (tokens := self._last_step.tokens) is None:
            return super().sample(hidden_states, input_batch, grammar_output)
        # A chunk need not end its prompt.
        ends = (input_batch.seq_lens.numpy() >= input_batch.prefill_len_np).astype("int32")
        sampled, rejected = torch.from_numpy(ends), torch.from_numpy(0 * ends)
        return SamplerOutput(tokens.view(-1, 1), None, None, sampled, rejected), sampled, rejected

    def sample_tokens(self, grammar_output: Any) -> Any:
        """Samples, and reports `NO_TOKEN` for a request whose logits are all masked.

        That is no valid token id, so it is set only after the runner has updated its tables.
        """
        step = super().sample_tokens(grammar_output)
        # A step that sampled inside its graph has left no logits, and had no constraints.
        if step is not None and (logits := getattr(self.sampler, "sampled_logits", None)):
            self.sampler.sampled_logits = None
            for tokens, (logit,) in zip(step.sampled_token_ids, logits, strict=False):
                if tokens and logit == -torch.inf:
                    tokens[0] = NO_TOKEN
        return step

    def update_requests(self, scheduler_output: Any) -> None:
        super().update_requests(scheduler_output)
        if not self.is_last_pp_rank:
            take_sampled_tokens(self.req_states, scheduler_output.scheduled_cached_reqs)

    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        if self._patches or self.model_config.quantization:
            raise NotImplementedError(
                "vllm-backend-plugin folds and packs weights as it loads them, and cannot reload "
                "them in place. Start the engine again."
            )
        super().reload_weights(*args, **kwargs)

    def shutdown(self) -> None:
        for patch in self._patches:
            patching.undo(patch)
        self._patches, self._common_sampler = (), None
        self._step, self._last_step = Step(None), StepResult(None)
        super().shutdown()
