"""A drafting head on the fused decoder, whichever kind it is."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from vllm_backend_models.batch import Batch
from vllm_backend_models.fused import FusedDecoder
from vllm_backend_models.roles import Binder
from vllm_backend_ops import ops

Transform = Callable[[Tensor], Any]


def _unchanged(states: Tensor) -> Tensor:
    return states


@dataclass(frozen=True)
class FusedHead:
    """A head takes a token and the hidden state that came before it, and guesses the next token.

    Its first guess takes the model's state, and each further one the state that it gave itself.
    """

    decoder: FusedDecoder
    """Takes the tokens of a batch, and their states as its only `layer_inputs`."""
    write_cache: Callable[[Batch], object] | None
    """Only adds a batch to the head's KV cache. It is None if the head reads the model's cache."""
    taps: tuple[int, ...] = ()
    """The model's layers whose inputs it takes side by side, in place of the last state."""
    from_model: Transform = _unchanged
    """Turns what it takes from the model into a state."""
    to_next: Transform = _unchanged
    """Turns its decoder's output into the state for its next guess."""
    logits_norm: Transform = _unchanged
    lm_head: nn.Module | None = None
    """Its own vocabulary head, if it does not share the model's."""
    own_logits: Transform | None = None
    """Computes its logits, if that is no plain product with a vocabulary head."""
    token_ids: Tensor | None = None
    """The model's token for each of its logits, if its vocabulary is smaller."""


def side_by_side(first: Any, second: Any) -> Tensor:
    return ops.join_heads(first[:, None], second[:, None])


def head_decoder(
    binder: Binder, config: Any, embedding: Transform, layers: Sequence[Any], final_norm: Transform
) -> FusedDecoder:
    here, hooks = range(len(layers)), binder.before_step
    return FusedDecoder(config, embedding, layers, here, final_norm, binder.rows, hooks, None)
