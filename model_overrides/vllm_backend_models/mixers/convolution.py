"""The short causal convolution of recurrent mixers, and LFM2's mixer, which has nothing else."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from torch import Tensor, nn

from vllm_backend_models.batch import Batch
from vllm_backend_models.blocks.linear import Linear, column_linear, row_linear
from vllm_backend_models.mixers.state import claim_stateful
from vllm_backend_models.roles import Binder
from vllm_backend_models.rollback import Sequences
from vllm_backend_ops import ops
from vllm_backend_ops.formats.weight import Int8Input


class Convolution(NamedTuple):
    weight: Tensor
    bias: Tensor | None

    @classmethod
    def of(cls, module: Any, order: Any = slice(None)) -> Self:
        """Takes the weights of a conv1d module, with its channels put in the inputs' `order`."""
        bias = None if module.bias is None else module.bias[order]
        return cls(module.weight[order, 0].T.contiguous(), bias)

    def __call__(self, batch: Batch, block: Any, x: Tensor) -> Tensor:
        """Convolves `x` with its latest inputs, which are the first part of the block's state."""
        # Only we read the state, so whichever way round vLLM has shaped it is of no account.
        recent_inputs = block.kv_cache[0]
        state = recent_inputs.view(len(recent_inputs), len(self.weight) - 1, x.shape[1])
        return batch.scan(self._convolve, block.prefix, state, x)

    def _convolve(self, state: Tensor, sequences: Sequences, x: Tensor) -> Tensor:
        return ops.causal_conv(x, *self, state, *sequences)


@dataclass(frozen=True)
class ShortConv:
    path: str = "short_conv"

    def bind(self, binder: Binder, layer: nn.Module) -> "FusedShortConv":
        block = claim_stateful(binder, layer, self.path)
        return FusedShortConv(
            column_linear(binder.claim(block, "in_proj")),
            Convolution.of(binder.claim(block, "conv")),
            row_linear(binder.claim(block, "out_proj")),
            block,
        )


@dataclass(frozen=True, slots=True)
class FusedShortConv:
    input: Linear
    """Projects to the convolution's input gates, its output gates, and its input."""
    convolution: Convolution
    output: Linear
    block: Any

    @property
    def int8_input(self) -> Int8Input | None:
        return self.input.weight.int8_input

    def __call__(
        self,
        batch: Batch,
        hidden_states: Tensor,
        residual: Tensor | None,
        smooth_quant_scale: Tensor | None,
    ) -> Tensor:
        before, after, x = self.input(hidden_states, smooth_quant_scale)[:, None].chunk(3, dim=2)
        y = self.convolution(batch, self.block, ops.gate(x, before, "none"))
        return self.output(ops.gate(y[:, None], after, "none"), None, residual)
