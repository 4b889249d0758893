"""Lets pipeline stages work at the same time, each on another batch."""

from typing import Any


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
    """Copies the last stage's sampled tokens into an earlier stage's request `states`."""
    history, lengths = states.all_token_ids.numpy(), states.total_len.numpy()
    latest = states.last_sampled_tokens.numpy()
    news = scheduled.req_ids, scheduled.num_computed_tokens, scheduled.new_token_ids
    for name, start, tokens in zip(*news, strict=True):
        row, end = states.req_id_to_index[name], start + len(tokens)
        if end > lengths[row]:
            history[row, start:end], latest[row], lengths[row] = tokens, tokens[-1], end
