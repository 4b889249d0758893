"""The integer, fp8 and NVFP4 schemes of compressed-tensors, which llm-compressor writes."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self

import torch
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.utils.match import match_name
from torch import Tensor

from vllm_backend_ops.formats.floats import WeightOnly
from vllm_backend_ops.formats.int8 import AffineInt8Weight, Int8Weight
from vllm_backend_plugin.weights.schemes.compressed_integers import CompressedStorage
from vllm_backend_plugin.weights.schemes.config import (
    QuantizedConfig,
    UnsupportedSchemeError,
    require_zeros,
    with_vllm_names,
)
from vllm_backend_plugin.weights.schemes.fp8 import UNUSED_PARTS, Fp8Storage
from vllm_backend_plugin.weights.schemes.nvfp4 import Nvfp4Storage
from vllm_backend_plugin.weights.schemes.parameters import Scheme
from vllm_backend_plugin.weights.schemes.storage import Storage

_FORMATS = (
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mixed-precision",
)
_INT8, _INTEGERS, _FP8 = [(8, "int")], [(4, "int"), (8, "int")], [(8, "float")]
_NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
_BY_ROW = "tensor", "channel"
_EVERY_LINEAR = "Linear"
_BYTES_A_WORD = 4


class CompressedTensorsConfig(QuantizedConfig):
    flags = ("compressed-tensors",)
    stored_names: ClassVar[Mapping[str, str]] = {
        "per_channel_scale": "weight_scale",
        "qweight": "weight_packed",
    }

    def __init__(self, targets: dict[str, Scheme | Storage | None], weight_bits: int) -> None:
        """`targets` are in order of precedence."""
        super().__init__()
        self.targets, self.weight_bits = targets, weight_bits
        self._renamed_prefixes: dict[str, str] = {}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        if config.get("transform_config"):
            raise UnsupportedSchemeError("compressed-tensors with a transform_config")
        if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
            raise UnsupportedSchemeError("compressed-tensors with sparse storage")
        groups, layout = config["config_groups"].values(), config["format"]
        plans = {target: _plan(group, layout) for group in groups for target in group["targets"]}
        for each in (layout, *(group.get("format") or layout for group in groups)):
            if each not in _FORMATS:
                raise UnsupportedSchemeError(f"compressed-tensors in the format {each!r}")
        if "Embedding" in plans:
            raise UnsupportedSchemeError("quantized embeddings")

        targets: dict[str, Scheme | Storage | None] = dict.fromkeys(config.get("ignore") or ())
        for target in sorted(plans, key=lambda t: (t == _EVERY_LINEAR, t.startswith("re:"), t)):
            targets.setdefault(target, plans[target])
        return cls(targets, min((group["weights"]["num_bits"] for group in groups), default=8))

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        super().apply_vllm_mapper(hf_to_vllm_mapper)
        self._renamed_prefixes |= hf_to_vllm_mapper.orig_to_new_prefix
        self.targets = {
            name: plan
            for target, plan in self.targets.items()
            for name in with_vllm_names([target], hf_to_vllm_mapper)
        }

    def scheme_of(self, name: str, is_head: bool, fused_name: str | None = None) -> Scheme | None:
        plan = self._plan_of(name, fused_name)
        return plan.scheme if isinstance(plan, Storage) else plan

    def storage_of(self, module: str) -> Storage | None:
        return plan if isinstance(plan := self._plan_of(module), Storage) else None

    def _plan_of(self, name: str, fused_name: str | None = None) -> Scheme | Storage | None:
        for target, plan in self.targets.items():
            is_fused_target = fused_name and self._matches_fused(target, fused_name)
            if is_fused_target or self._matches(target, name):
                return plan
        return None

    def _matches(self, target: str, module: str) -> bool:
        spellings = self._aliases(module)
        return target == _EVERY_LINEAR or any(match_name(each, target) for each in spellings)

    def _matches_fused(self, target: str, fused: str) -> bool:
        """Tells whether `target` means the fused linear itself, and not a part such as up_proj."""
        parts = (self._matches(target, part) for part in self.parts_of(fused))
        return self._matches(target, fused) and not any(parts)

    def _aliases(self, name: str) -> Iterator[str]:
        """Yields a module's name, and those that vLLM renames to it: a pattern keeps the old."""
        yield name
        for old, new in self._renamed_prefixes.items():
            if f"{name}.".startswith(new):
                yield (old + f"{name}.".removeprefix(new)).removesuffix(".")

    def translated(self, name: str, tensor: Tensor) -> tuple[str, Tensor] | None:
        module, _, stored = name.rpartition(".")
        is_of_inputs = stored in ("input_scale", "input_zero_point")
        if stored in UNUSED_PARTS and (self.storage_of(module) or not is_of_inputs):
            return None
        if stored in ("weight_shape", "input_global_scale"):
            return None
        if stored == "weight" and tensor.dtype == torch.int8:
            return f"{module}.qweight", tensor
        if stored == "weight_packed":
            tensor = _unpacked(tensor)
        if stored == "weight_zero_point" and tensor.dtype == torch.int32:
            tensor = _unpacked(tensor.T).T
        if stored.endswith("_zero_point"):
            scheme = self.scheme_of(module, is_head=False)
            if scheme is None or stored not in scheme.tensors:  # older releases wrote them all
                require_zeros(tensor)
                return None
        return super().translated(name, tensor)


def _unpacked(words: Tensor) -> Tensor:
    """Unpacks int8 values from int32 words, each of which holds four with 128 added."""
    return (words.flatten().view(torch.int8) ^ -128).view(len(words), -1)


def _plan(group: dict[str, Any], layout: str) -> Scheme | Storage:
    """Returns the scheme of a format that takes the stored tensors, or how to repack them."""
    # These come first, since the library's own advice would be to relabel the checkpoint.
    given, inputs = group["weights"], group.get("input_activations")
    if not given or group.get("output_activations"):
        raise UnsupportedSchemeError("compressed-tensors with quantized outputs or float weights")
    if _NVFP4.items() <= given.items() and given.get("symmetric", True):
        return Nvfp4Storage("weight_packed", "weight_global_scale", divides=True)
    if inputs and inputs["num_bits"] != 8:
        raise UnsupportedSchemeError(f"{inputs['num_bits']}-bit {inputs['type']} activations")
    reordered = given.get("actorder") in ("group", "dynamic", True)
    given = given | {"actorder": None}  # The library has dropped reordered groups.
    if given["type"] == "float":
        return _fp8(_supported("weights", given, _FP8, [*_BY_ROW, "group", "block"]), reordered)
    weights = _supported("weights", given, _INTEGERS, [*_BY_ROW, "group"])
    size = weights.group_size if weights.strategy == "group" else None
    if weights.num_bits == 8 and not (size and (inputs or reordered)):
        return _int8(weights, size, inputs)
    in_words = (group.get("format") or layout) == "pack-quantized"
    reordered = bool(size and reordered)
    return CompressedStorage(weights.num_bits, size, reordered, weights.symmetric, in_words)


def _fp8(weights: QuantizationArgs, reordered: bool) -> Fp8Storage:
    if reordered or not weights.symmetric:
        raise UnsupportedSchemeError("fp8 weights with zero points or reordered groups")
    if weights.strategy == "block":
        return Fp8Storage(tuple(weights.block_structure))
    return Fp8Storage((1, weights.group_size) if weights.strategy == "group" else None)


def _int8(weights: QuantizationArgs, group_size: int | None, inputs: Any) -> Scheme:
    stored = frozenset([] if weights.symmetric else ["weight_zero_point"])
    if not inputs:
        return Scheme(WeightOnly, stored, group_size, _BYTES_A_WORD)
    if inputs.get("dynamic"):
        # One dynamic scale for a whole tensor would make answers depend on the batch.
        inputs = _supported("activations", inputs, _INT8, ["token", "tensor"])
    else:
        inputs = _supported("static activations", inputs, _INT8, ["tensor"])
        stored |= {"input_scale", *([] if inputs.symmetric else ["input_zero_point"])}
    kind = Int8Weight if inputs.dynamic and inputs.symmetric else AffineInt8Weight
    return Scheme(kind, stored, padding=_BYTES_A_WORD)


def _supported(
    what: str, given: dict[str, Any], types: list[tuple[int, str]], strategies: list[str]
) -> QuantizationArgs:
    if (given["num_bits"], given["type"]) not in types:
        raise UnsupportedSchemeError(f"{given['num_bits']}-bit {given['type']} {what}")
    if given["strategy"] not in strategies:
        raise UnsupportedSchemeError(f"{what} with the strategy {given['strategy']!r}")
    return QuantizationArgs(**{key: value for key, value in given.items() if value is not None})
