"""The 8-bit integer schemes of compressed-tensors, which llm-compressor writes."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self

import torch
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.utils.match import match_name
from torch import Tensor

from vllm_backend_ops.formats.floats import WeightOnly
from vllm_backend_ops.formats.int8 import AffineInt8Weight, Int8Weight
from vllm_backend_plugin.quantization.checkpoints.config import (
    QuantizedConfig,
    UnsupportedSchemeError,
    require_zeros,
    with_vllm_names,
)
from vllm_backend_plugin.quantization.loading.parameters import Scheme

_FORMATS = "int-quantized", "naive-quantized", "pack-quantized", "mixed-precision"
_EVERY_LINEAR = "Linear"
_BYTES_A_WORD = 4


class CompressedTensorsConfig(QuantizedConfig):
    stored_names: ClassVar[Mapping[str, str]] = {
        "per_channel_scale": "weight_scale",
        "qweight": "weight_packed",
    }

    def __init__(self, targets: dict[str, Scheme | None]) -> None:
        """`targets` are in order of precedence."""
        super().__init__()
        self.targets = targets
        self._renamed_prefixes: dict[str, str] = {}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        for key in ("kv_cache_scheme", "transform_config"):
            if config.get(key):
                raise UnsupportedSchemeError(f"compressed-tensors with a {key}")
        if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
            raise UnsupportedSchemeError("compressed-tensors with sparse storage")
        groups = config["config_groups"].values()
        schemes = {target: _scheme(group) for group in groups for target in group["targets"]}
        if config["format"] not in _FORMATS:
            raise UnsupportedSchemeError(f"compressed-tensors in the format {config['format']!r}")
        if "Embedding" in schemes:
            raise UnsupportedSchemeError("quantized embeddings")

        targets: dict[str, Scheme | None] = dict.fromkeys(config.get("ignore") or ())
        for target in sorted(schemes, key=lambda t: (t == _EVERY_LINEAR, t.startswith("re:"), t)):
            targets.setdefault(target, schemes[target])
        return cls(targets)

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        self._renamed_prefixes |= hf_to_vllm_mapper.orig_to_new_prefix
        self.targets = {
            name: scheme
            for target, scheme in self.targets.items()
            for name in with_vllm_names([target], hf_to_vllm_mapper)
        }

    def scheme_of(self, name: str, is_head: bool, fused_name: str | None = None) -> Scheme | None:
        for target, scheme in self.targets.items():
            if self._names(target, name) or (fused_name and self._names_whole(target, fused_name)):
                return scheme
        return None

    def _names(self, target: str, module: str) -> bool:
        spellings = self._spellings(module)
        return target == _EVERY_LINEAR or any(match_name(each, target) for each in spellings)

    def _names_whole(self, target: str, fused: str) -> bool:
        """A pattern for up_proj may fit gate_up_proj too, and then means only that part."""
        return self._names(target, fused) and not any(
            self._names(target, part) for part in self.parts_of(fused)
        )

    def _spellings(self, name: str) -> Iterator[str]:
        """Yields a module's name, and those that vLLM renames to it: a pattern keeps the old."""
        yield name
        for old, new in self._renamed_prefixes.items():
            if f"{name}.".startswith(new):
                yield (old + f"{name}.".removeprefix(new)).removesuffix(".")

    def translated(self, name: str, tensor: Tensor) -> tuple[str, Tensor] | None:
        module, _, stored = name.rpartition(".")
        if stored == "weight_shape":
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
    """Each int32 holds four neighbours of a row, with 128 added to each."""
    return (words.flatten().view(torch.int8) ^ -128).view(len(words), -1)


def _scheme(group: dict[str, Any]) -> Scheme:
    # These come first, since the library's own advice would be to relabel the checkpoint.
    weights, inputs = group["weights"], group.get("input_activations")
    if not weights or group.get("output_activations"):
        raise UnsupportedSchemeError("compressed-tensors with quantized outputs or float weights")
    if weights.get("actorder") in ("group", "dynamic", True):
        raise UnsupportedSchemeError("weights whose groups are reordered (actorder)")
    weights = _supported("weights", weights, ["tensor", "channel", *([] if inputs else ["group"])])
    if inputs and inputs.get("dynamic"):
        # One dynamic scale for a whole tensor would make answers depend on the batch.
        inputs = _supported("activations", inputs, ["token", "tensor"])
    elif inputs:
        inputs = _supported("static activations", inputs, ["tensor"])
    stored = frozenset([] if weights.symmetric else ["weight_zero_point"])
    if not inputs:
        group_size = weights.group_size if weights.strategy == "group" else None
        return Scheme(WeightOnly, stored, group_size, _BYTES_A_WORD)
    if not inputs.dynamic:
        stored |= {"input_scale", *([] if inputs.symmetric else ["input_zero_point"])}
    kind = Int8Weight if inputs.dynamic and inputs.symmetric else AffineInt8Weight
    return Scheme(kind, stored, padding=_BYTES_A_WORD)


def _supported(what: str, given: dict[str, Any], strategies: list[str]) -> QuantizationArgs:
    if (given["num_bits"], given["type"]) != (8, "int"):
        raise UnsupportedSchemeError(f"{given['num_bits']}-bit {given['type']} {what}")
    if given["strategy"] not in strategies:
        raise UnsupportedSchemeError(f"{what} with the strategy {given['strategy']!r}")
    return QuantizationArgs(**{key: value for key, value in given.items() if value is not None})
