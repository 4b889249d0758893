"""An int8 linear inside vLLM: which ops its parameters go to."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearMethodBase

from vllm_backend_models.blocks.linear import Int8Weight, Linear, Product
from vllm_backend_ops import ops
from vllm_backend_plugin.layers import on_rows
from vllm_backend_plugin.quantization.parameters import add_parameters
from vllm_backend_plugin.quantization.scheme import Scheme


class Int8Method(LinearMethodBase):
    """One for each layer."""

    def __init__(self, scheme: Scheme) -> None:
        self.scheme = scheme
        self._packed = False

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
        self._inputs, load_shard = input_size_per_partition, extra_weight_attrs["weight_loader"]
        outputs = sum(output_partition_sizes)
        add_parameters(layer, self.scheme, outputs, self._inputs, input_size, load_shard)

    def tie_weights(self, layer: nn.Module, embed_tokens: nn.Module) -> nn.Module:
        return layer  # a quantized head has weights of its own

    def pack(self, layer: Any) -> Tensor:
        if self.scheme.inputs and not self._packed:
            self.use_packed(layer, ops.pack_int8_weight(layer.qweight.data))
        return layer.qweight.data

    def use_packed(self, layer: Any, packed: Tensor) -> None:
        layer.qweight.data, self._packed = packed, True

    def process_weights_after_loading(self, layer: Any) -> None:
        self.pack(layer)
        self._weight = self._with_int8_inputs(layer) if self.scheme.inputs else _weight_only(layer)
        if "mean_input" in self.scheme.tensors:
            self._weight = _Centred(self._weight, layer.mean_input, layer.mean_output)

    def int8_weight(self, layer: nn.Module) -> Int8Weight | Product:
        return self._weight

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return on_rows(Linear(self._weight, bias), x)

    def _with_int8_inputs(self, layer: Any) -> Int8Weight | Product:
        stored, static = dict(layer.named_parameters()), self.scheme.inputs == "per_tensor"
        rotation, ones = int(stored.get("rotation_block", 1)), torch.ones(self._inputs).float()
        if rotation < 1 or rotation.bit_count() > 1 or self._inputs % rotation:
            raise ValueError(
                f"{layer.prefix}.rotation_block is {rotation}, which is no power of two that "
                f"divides the layer's {self._inputs} inputs on this rank. Quantize the model "
                "again, with this --tensor-parallel-size."
            )
        scales, smooth = (
            layer.per_channel_scale,
            stored.get("smooth", stored.get("scale_to_int", ones)),
        )
        if (step := stored.get("input_scale")) is not None:
            if not (1 / step).isfinite():
                raise ValueError(f"{layer.prefix}.input_scale is 0. Quantize the model again.")
            scales, smooth = scales * step, smooth / step
        weight = Int8Weight(layer.qweight, scales, smooth, rotation)

        zero = int(stored.get("input_zero_point", 0)) if static else None
        affine, zeros = static or self.scheme.asymmetric_inputs, stored.get("weight_zero_point")
        if not affine and zeros is None:
            return weight
        if zeros is None and not zero and not self.scheme.asymmetric_inputs:
            return _Unfused(weight, affine, zero, None)
        unit = torch.ones_like(scales)
        sums = ops.int8_linear(ones[None].to(torch.int8), unit[:1], weight.packed, unit)[0]
        return _Unfused(weight, affine, zero, (0 * unit if zeros is None else zeros.float(), sums))


@dataclass(frozen=True)
class _Unfused:
    """Static or asymmetric int8, for which no norm or activation prepares the input."""

    weight: Int8Weight
    affine_inputs: bool
    static_zero: int | None
    zeros_and_sums: tuple[Tensor, Tensor] | None
    """The weight's, unless every zero point on both sides is 0."""

    def __call__(self, x: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
        weight, zeros = self.weight, None
        transform = weight.smooth, weight.rotation
        if self.affine_inputs:
            values, scales, zeros = ops.affine_quantize(x, *transform, self.static_zero)
        else:
            values, scales = ops.quantize(x, *transform)
        if offsets := self.zeros_and_sums:
            residual = ops.zero_point_terms(
                values, scales, zeros, weight.scales, *offsets, residual
            )
        return ops.int8_linear(
            values, scales, weight.packed, weight.scales, bias, residual, x.dtype
        )


@dataclass(frozen=True)
class _Centred:
    """Only how the input differs from its mean is rounded. The mean's own product is exact."""

    weight: Int8Weight | Product
    mean_input: Tensor
    mean_output: Tensor

    def __call__(self, x: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
        offset = self.mean_output if bias is None else self.mean_output + bias
        return Linear(self.weight, offset)(x - self.mean_input, None, residual).to(x.dtype)


def _weight_only(layer: Any) -> Product:
    weight, zeros = layer.qweight, getattr(layer, "weight_zero_point", None)
    scales = layer.per_channel_scale.view(len(weight), -1)
    zeros = None if zeros is None else zeros.view_as(scales)
    return lambda x, *addends: ops.weight_only_linear(x, weight, scales, zeros, *addends)
