"""Our scheduler. It is vLLM's, and can also fail one request and keep pipeline stages busy."""

import math
import pkgutil
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.outputs import RequestError
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.request import Request, RequestStatus

from vllm_backend_errors import RefusalError
from vllm_backend_plugin.engine.checkpoints import Checkpoints
from vllm_backend_plugin.startup.prefixes import answer_checkpoint_tokens
from vllm_backend_plugin.startup.scheduling import FULL_SPEED_TOKENS, lone_step_tokens
from vllm_backend_plugin.startup.speculation import may_have_head

logger = init_logger(f"vllm.{__name__}")

NO_TOKEN = -1
"""What the runner reports for a request whose constraints rule out every token."""


def new_scheduler(vllm_config: VllmConfig, **options: Any) -> Scheduler:
    """Makes our scheduler. A class that the user or the model has chosen goes on top of it."""
    chosen = getattr(vllm_config.scheduler_config, "chosen_scheduler_cls", None) or Scheduler
    chosen = pkgutil.resolve_name(chosen) if isinstance(chosen, str) else chosen
    if not issubclass(chosen, Scheduler):
        raise RefusalError(f"--scheduler-cls must be a subclass of {Scheduler}. Make it one.")
    bases = (HostScheduler,) if issubclass(HostScheduler, chosen) else (chosen, HostScheduler)
    return type(chosen.__name__, bases, {})(vllm_config=vllm_config, **options)


class HostScheduler(Scheduler):
    dynamic_sd_lookup: list[int] | None
    max_num_scheduled_tokens: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # The failures that the next step will report, with the client of each.
        self._failures: list[tuple[int, EngineCoreOutput]] = []
        # Without this table, vLLM pads each step with empty drafts.
        if self.num_spec_tokens and self.dynamic_sd_lookup is None:
            self.dynamic_sd_lookup = [self.num_spec_tokens] * (self.max_num_running_reqs + 1)
        self._shared_step = self.max_num_scheduled_tokens
        # With LoRA the buffers are sized for drafts, and tell nothing of the steps.
        most = (
            self._shared_step if self.lora_config else self.scheduler_config.max_num_batched_tokens
        )
        self._lone_step = min(lone_step_tokens(self._shared_step), most)
        self._started: set[str] = set()
        self._checkpoints = None
        if self.mamba_partial_cache_hit and (every := answer_checkpoint_tokens(self.vllm_config)):
            self._checkpoints = Checkpoints(self.kv_cache_manager, every)
        if may_have_head(self.vllm_config):  # A head caches its drafts, in the model's blocks.
            self.num_lookahead_tokens = self.num_spec_tokens - 1

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        if self.parallel_config.pipeline_parallel_size > 1:
            self._spread_over_stages()
        self._drop_unwanted_drafts()
        budget = self.max_num_scheduled_tokens
        if self.get_num_unfinished_requests() == 1:
            self.max_num_scheduled_tokens = self._lone_step
        step = super().schedule(*args, **kwargs)
        self.max_num_scheduled_tokens = budget
        self._started -= step.preempted_req_ids or set()
        for new in step.scheduled_new_reqs:
            self._started.add(new.req_id)
            new.cache_salt = self.requests[
                new.req_id
            ].cache_salt  # Drafters keep users apart by it.
        step.may_burst = self._may_burst(step)
        return step

    def _may_burst(self, step: SchedulerOutput) -> bool:
        """Tells whether the runner may go on for several steps, as nothing else waits for it."""
        is_alone = self.parallel_config.data_parallel_size == 1
        has_all = len(step.num_scheduled_tokens) == self.get_num_unfinished_requests()
        return is_alone and has_all and not any(each.resumable for each in self.running)

    def _drop_unwanted_drafts(self) -> None:
        # A hybrid's step with drafts scans its tokens twice, which a prompt should be spared.
        has_waiting = self.get_num_unfinished_requests() > len(self.running)
        for request in self.running:
            # Streamed input goes on after a stop, so nothing may be computed or drafted past one.
            if request.resumable or (self.has_mamba_layers and has_waiting):
                request.spec_token_ids = []

    def _spread_over_stages(self) -> None:
        """Holds some decoding requests back for a step, so that each stage has a batch."""
        decoding = [
            each for each in self.running if each.num_output_tokens and not each.is_prefill_chunk
        ]
        ready = [each for each in decoding if each.num_computed_tokens < each.num_tokens]
        share = math.ceil(len(decoding) / self.parallel_config.pipeline_parallel_size)
        for request in ready[share:]:
            request.next_decode_eligible_step = self.current_step + 2

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: Any
    ) -> dict[int, EngineCoreOutputs]:
        step = model_runner_output
        for request_id, tokens in zip(step.req_ids, step.sampled_token_ids or (), strict=False):
            if not (request := self.requests.get(request_id)):
                continue
            if tokens[1:] and request_id not in scheduler_output.scheduled_spec_decode_tokens:
                request.num_computed_tokens += len(tokens) - 1  # The runner took further steps.
            if NO_TOKEN in tokens:
                self.fail_request(request_id, _describe_dead_end(request))
        outputs = super().update_from_output(scheduler_output, step)
        if self._checkpoints:
            for request in self.running:
                self._checkpoints.keep_state(request)
        if scheduler_output.has_structured_output_requests:
            for output in (each for batch in outputs.values() for each in batch.outputs):
                # Only a grammar that rejects its own choice ends a request with both of these.
                if output.finish_reason == FinishReason.ERROR and output.new_token_ids:
                    _set_error(output, "The grammar of structured_outputs is stuck. Simplify it.")
        for client, failure in self._failures:
            outputs.setdefault(client, EngineCoreOutputs()).outputs.append(failure)
        self._failures.clear()
        return outputs

    def _free_blocks(self, request: Request) -> None:
        # A request that was still loading counts tokens as computed which its blocks may lack.
        has_run = request.request_id in self._started
        self._started.discard(request.request_id)
        if self._checkpoints:
            self._checkpoints.finish(request, has_run)
        super()._free_blocks(request)
        if has_run and self.connector:
            self.connector.save(request)

    def _mamba_block_aligned_split(
        self,
        request: Request,
        num_new_tokens: int,
        num_new_local_computed_tokens: int = 0,
        num_external_computed_tokens: int = 0,
    ) -> int:
        """Cuts a long prompt into chunks, since a state can be kept only at the end of one."""
        found = num_new_local_computed_tokens, num_external_computed_tokens
        block, start = self.cache_config.block_size, request.num_computed_tokens + sum(found)
        most = max(min(FULL_SPEED_TOKENS, self._shared_step), block)
        # Other chats are likely to share the system prompt, and to part right after it.
        is_prompt = start < request.num_prompt_tokens
        if is_prompt and (shared := _first_message_tokens(request) // block * block) > start:
            most = min(most, shared - start)
        return super()._mamba_block_aligned_split(request, min(num_new_tokens, most), *found)

    def fail_request(self, request_id: str, message: str) -> None:
        """Ends one request. A server answers with a 400, and `LLM` with a `stop_reason`."""
        for request in self.finish_requests(request_id, RequestStatus.FINISHED_ERROR):
            output = EngineCoreOutput(
                request_id=request_id,
                new_token_ids=[],
                pooling_output=torch.empty(0) if request.pooling_params else None,
                finish_reason=request.get_finished_reason(),
                events=request.take_events(),
            )
            _set_error(output, message)
            self._failures.append((request.client_index, output))


def _first_message_tokens(request: Request) -> int:
    """Returns where a chat's first message ends, with a token that also ends answers; or 0."""
    ends = request.sampling_params.all_stop_token_ids if request.sampling_params else ()
    tokens = enumerate(request.prompt_token_ids or ())
    return next((index + 1 for index, token in tokens if index and token in ends), 0)


def _set_error(output: EngineCoreOutput, message: str) -> None:
    logger.warning("Request %s failed: %s", output.request_id, message)
    output.stop_reason = message
    output.error = RequestError(code="validation_error", message=message)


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
