"""Griffin's recurrent block: a short convolution and a gated scan."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from vllm.config import VllmConfig
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, RowParallelLinear

from vllm_backend_models.batch import Batch
from vllm_backend_models.blocks.linear import Linear, column_linear, row_linear
from vllm_backend_models.building.layer import LayerBuilder, place
from vllm_backend_models.mixers.convolution import Convolution
from vllm_backend_models.mixers.state import RecurrentState
from vllm_backend_models.roles import Binder
from vllm_backend_models.rollback import Sequences
from vllm_backend_ops import ops
from vllm_backend_ops.formats.weight import Int8Input


@dataclass(frozen=True)
class RgLru:
    """The block's spec. Modules have RecurrentGemma's names, with linear_x and linear_y fused."""

    path: str
    width: int
    blocks: int
    taps: int

    def state_shapes(self, vllm_config: VllmConfig) -> tuple[tuple[int, ...], ...]:
        """Returns a request's state shapes: the convolution's last inputs, then the scan's."""
        width = self.width // vllm_config.parallel_config.tensor_parallel_size
        return (self.taps - 1, width), (width,)

    def build(self, builder: LayerBuilder) -> None:
        path, outer, width = self.path, builder.config.hidden_size, self.width
        blocks, size = builder.share(self.blocks, "gate blocks"), width // self.blocks
        both = [width, width]
        builder.linear(MergedColumnParallelLinear, f"{path}.linear_xy", outer, both, bias=True)
        builder.linear(RowParallelLinear, f"{path}.linear_out", width, outer, bias=True)
        for name, shape in {
            "conv_1d.weight": (blocks * size, 1, self.taps),
            "conv_1d.bias": (blocks * size,),
            "rg_lru.recurrent_param": (blocks * size,),
            "rg_lru.input_gate_weight": (blocks, size, size),
            "rg_lru.input_gate_bias": (blocks, size),
            "rg_lru.recurrent_gate_weight": (blocks, size, size),
            "rg_lru.recurrent_gate_bias": (blocks, size),
        }.items():
            builder.split_parameter(f"{path}.{name}", *shape)
        config, name = builder.vllm_config, f"{builder.prefix}.{path}.state"
        place(
            builder.layer, f"{path}.state", RecurrentState(config, name, self.state_shapes(config))
        )

    def bind(self, binder: Binder, layer: nn.Module) -> "FusedRgLru":
        block: Any = binder.claim(layer, self.path)
        lru = block.rg_lru
        return FusedRgLru(
            column_linear(binder.claim(block, "linear_xy")),
            Convolution.of(block.conv_1d),
            _fuse_parameters(lru.input_gate_weight, lru.recurrent_gate_weight),
            _fuse_parameters(lru.input_gate_bias, lru.recurrent_gate_bias),
            8 * functional.softplus(lru.recurrent_param.float()),
            block.state,
            row_linear(binder.claim(block, "linear_out")),
        )


@dataclass(frozen=True, slots=True)
class FusedRgLru:
    input: Linear
    """Gives what is convolved and scanned, and then the output's gate."""
    convolution: Convolution
    gates_weight: Tensor
    """Each block gives its input gates, and then its recurrent gates."""
    gates_bias: Tensor
    decay_rates: Tensor
    state: RecurrentState
    output: Linear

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
        x, output_gate = self.input(hidden_states, smooth_quant_scale).chunk(2, dim=1)
        x = self.convolution(batch, self.state, x)
        gates = ops.grouped_linear(x, self.gates_weight, self.gates_bias)
        input_gate, recurrent_gate = gates.view(len(x), len(self.gates_weight), 2, -1).unbind(2)
        inputs = x, input_gate, recurrent_gate, output_gate
        y = batch.scan(self._scan, self.state.prefix, self.state.kv_cache[1], *inputs)
        return self.output(y, None, residual)

    def _scan(self, state: Tensor, sequences: Sequences, *inputs: Tensor) -> Tensor:
        x, input_gate, recurrent_gate, output_gate = inputs
        rest: Any = self.decay_rates, state, *sequences, None, None, output_gate
        return ops.rg_lru(x, input_gate, recurrent_gate, *rest)


def _fuse_parameters(first: Tensor, second: Tensor) -> Tensor:
    """Concatenates two parameters, and makes them views of the result."""
    fused = torch.cat([first, second], dim=-1)
    first.data, second.data = fused.chunk(2, dim=-1)
    return fused
