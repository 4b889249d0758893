"""Lets pipeline stages work at the same time, each on another batch."""

import math
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler


class PipelineScheduler(Scheduler):
    """vLLM's would put all decoding requests into one batch, which only one stage can work on."""

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        decoding = [
            each for each in self.running if each.num_output_tokens and not each.is_prefill_chunk
        ]
        ready = [each for each in decoding if each.num_computed_tokens < each.num_tokens]
        share = math.ceil(len(decoding) / self.parallel_config.pipeline_parallel_size)
        for request in ready[share:]:
            request.next_decode_eligible_step = self.current_step + 2  # It sits out this step.
        return super().schedule(*args, **kwargs)


class NoBroadcast:
    """Takes the place of vLLM's `PPHandler`, in which every stage waits for the last one's tokens.

    The scheduler sends those with each request's next step anyway.
    """

    def get_prev_sampled_outputs(self) -> None:
        return None

    def on_req_idx_freed(self, *_: Any) -> None:
        return None

    receive = broadcast = on_req_idx_freed


def take_sampled_tokens(states: Any, scheduled: Any) -> None:
    """Enters into an earlier stage's request `states` what the last stage has sampled."""
    history, lengths = states.all_token_ids.numpy(), states.total_len.numpy()
    latest = states.last_sampled_tokens.numpy()
    news = scheduled.req_ids, scheduled.num_computed_tokens, scheduled.new_token_ids
    for name, start, tokens in zip(*news, strict=True):
        row, end = states.req_id_to_index[name], start + len(tokens)
        if end > lengths[row]:
            history[row, start:end], latest[row], lengths[row] = tokens, tokens[-1], end
