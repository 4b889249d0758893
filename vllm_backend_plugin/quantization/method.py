"""A SmoothQuant linear inside vLLM: its parameters, their loading, and its forward."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearMethodBase
from vllm.model_executor.utils import set_weight_attrs

from vllm_backend_models.blocks.linear import Int8Weight, Linear
from vllm_backend_ops import ops
from vllm_backend_plugin.layers import on_rows


class SmoothQuantLinearMethod(LinearMethodBase):
    """One for each layer."""

    def __init__(self) -> None:
        self._packed = False
        self._loads: Counter[str] = Counter()

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        def add(name: str, data: Tensor, loader: Callable[..., None], **dims: int) -> None:
            def load(*arguments: Any) -> None:
                self._loads[name] += 1
                loader(*arguments)

            parameter = nn.Parameter(data, requires_grad=False)
            set_weight_attrs(parameter, {"weight_loader": load, **dims})
            layer.register_parameter(name, parameter)

        inputs, outputs = input_size_per_partition, sum(output_partition_sizes)
        load_shard, load_copy = (
            extra_weight_attrs["weight_loader"],
            partial(_load_copy, layer.prefix),
        )
        # NaN and 0 mark what the checkpoint has not filled in.
        unset = partial(torch.full, fill_value=torch.nan, dtype=torch.float32)
        qweight = torch.empty(outputs, inputs, dtype=torch.int8)
        add("qweight", qweight, load_shard, output_dim=0, input_dim=1)
        add("per_channel_scale", unset((outputs,)), load_shard, output_dim=0)
        add(
            "smooth",
            unset((inputs,)),
            load_shard if inputs < input_size else load_copy,
            input_dim=0,
        )
        add("rotation_block", torch.zeros(1, dtype=torch.int32), load_copy)

    def tie_weights(self, layer: nn.Module, embed_tokens: nn.Module) -> nn.Module:
        return layer  # a quantized head has weights of its own

    def pack(self, layer: Any) -> Tensor:
        if not self._packed:
            if self._loads["qweight"] < self._loads["per_channel_scale"]:
                raise ValueError(
                    f"{layer.prefix}.qweight is missing from the checkpoint. "
                    "Quantize the model again."
                )
            self.use_packed(layer, ops.pack_int8_weight(layer.qweight.data))
        return layer.qweight.data

    def use_packed(self, layer: Any, packed: Tensor) -> None:
        layer.qweight.data, self._packed = packed, True

    def process_weights_after_loading(self, layer: Any) -> None:
        for name in ("per_channel_scale", "smooth"):
            if not getattr(layer, name).isfinite().all():
                raise ValueError(
                    f"{layer.prefix}.{name} is missing from the checkpoint, or is not finite. "
                    "Quantize the model again."
                )
        rotation, inputs = int(layer.rotation_block), len(layer.smooth)
        if rotation < 1 or inputs % rotation:
            raise ValueError(
                f"{layer.prefix}.rotation_block is {rotation}, which does not divide the layer's "
                f"{inputs} inputs on this rank. Use a smaller --tensor-parallel-size, or serve the "
                "float checkpoint with --quantization smoothquant."
            )
        self.pack(layer)
        self._weight = Int8Weight(layer.qweight, layer.per_channel_scale, layer.smooth, rotation)

    def int8_weight(self, layer: nn.Module) -> Int8Weight:
        return self._weight

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return on_rows(Linear(self._weight, bias), x)


def _load_copy(prefix: str, parameter: nn.Parameter, loaded: Tensor, shard_id: Any = None) -> None:
    """Projections that vLLM fuses share one input, and each stores a copy of what prepares it."""
    loaded = loaded.to(parameter.dtype)
    if loaded.shape != parameter.shape or (
        getattr(parameter, "has_copy", False) and not torch.equal(parameter, loaded)
    ):
        raise ValueError(
            f"The projections of {prefix} need equal smooth and rotation_block tensors that fit "
            "their input. Quantize the model again."
        )
    parameter.data.copy_(loaded)
    parameter.has_copy = True  # type: ignore[attr-defined]
