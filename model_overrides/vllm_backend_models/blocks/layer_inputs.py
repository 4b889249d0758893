"""What some models feed into each layer's output, beside the embeddings that start the residual."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn

from vllm_backend_models.batch import Batch
from vllm_backend_models.roles import Binder
from vllm_backend_ops import ops


@dataclass(frozen=True)
class AddedInput:
    """Adds the batch's layer input of this `index`, if it has one."""

    index: int

    def bind(self, binder: Binder, layer: nn.Module) -> Callable[[Batch, Tensor], Tensor]:
        return self

    def __call__(self, batch: Batch, hidden_states: Tensor) -> Tensor:
        if self.index >= len(batch.layer_inputs):
            return hidden_states
        return ops.scaled_add(hidden_states, 1.0, batch.layer_inputs[self.index])
