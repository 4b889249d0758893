"""What the `quantization_config` of every kind of checkpoint has in common."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from itertools import starmap
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import (
    QuantizationConfig,
    QuantizeMethodBase,
)
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from vllm_backend_plugin.quantization.loading.checksums import is_int8_weight
from vllm_backend_plugin.quantization.loading.method import QuantizedMethod
from vllm_backend_plugin.quantization.loading.parameters import Scheme

METHOD, METHOD_4_BITS = "smoothquant", "smoothquant_w4a8"
METHODS = METHOD, METHOD_4_BITS


class UnsupportedSchemeError(ValueError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"vllm-backend-plugin has no kernels for {what}. Serve the float checkpoint, with "
            "--quantization smoothquant for int8."
        )


class QuantizedConfig(QuantizationConfig):
    weight_bits = 8
    stored_names: ClassVar[Mapping[str, str]] = {}
    """What the format calls each tensor of a weight format, where that differs."""

    @abstractmethod
    def scheme_of(self, name: str, is_head: bool, fused_name: str | None = None) -> Scheme | None:
        """Returns the scheme of one projection, or None if it is float.

        `fused_name` is that of the linear which vLLM runs it in, as a checkpoint may store it too.
        """

    def table_scheme(self) -> Scheme | None:
        """Returns the embedding's scheme, if its table is quantized and serves as the head too."""
        return None

    def is_packed(self, name: str, dtype: str) -> bool:
        """Tells whether a stored tensor ends up in a `qweight` alone, which later starts map."""
        return is_int8_weight(name, dtype)

    def translate(self, stored: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Turns the checkpoint's tensors into the weight formats'. It may join several."""
        return filter(None, starmap(self.translated, stored))

    def translated(self, name: str, tensor: Tensor) -> tuple[str, Tensor] | None:
        """Returns a stored tensor as its weight format wants it; or None, if it says nothing."""
        module, _, stored = name.rpartition(".")
        if stored == "qzeros":
            require_zeros(tensor)
            return None
        ours = next((ours for ours, theirs in self.stored_names.items() if theirs == stored), None)
        return f"{module}.{ours}" if ours else name, tensor

    def parts_of(self, prefix: str) -> list[str]:
        """Names the checkpoint's linears that vLLM fuses into this one."""
        name = prefix.rpartition(".")[2]
        parts = self.packed_modules_mapping.get(name, [name])
        return [prefix.removesuffix(name) + part for part in parts]

    def layer_scheme(self, layer: nn.Module, prefix: str) -> Scheme | None:
        is_head, parts = isinstance(layer, ParallelLMHead), self.parts_of(prefix)
        first, *others = (self.scheme_of(part, is_head, prefix) for part in parts)
        if any(scheme != first for scheme in others):
            raise ValueError(
                f"{' and '.join(parts)} run as one linear, but are not quantized alike. Give all "
                "of them one precision: a pattern that keeps one must match the others too."
            )
        return first

    def get_quant_method(self, layer: nn.Module, prefix: str) -> QuantizeMethodBase | None:
        if not isinstance(layer, LinearBase | ParallelLMHead):
            return None
        if scheme := self.layer_scheme(layer, prefix):
            return QuantizedMethod(scheme)
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None

    def get_name(self) -> str:
        return METHOD

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.float32, torch.bfloat16, torch.float16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []  # naming any would make vLLM refuse float checkpoints


def require_zeros(tensor: Tensor) -> None:
    if tensor.any():
        raise ValueError("It is not all zero, but the config says that the layer is symmetric.")


def with_vllm_names(names: Iterable[str], mapper: Any) -> list[str]:
    """Returns the module names, and also what vLLM renames them to."""
    names = list(names)
    renamed = mapper.apply_list([f"{name}.weight" for name in names])
    return list(dict.fromkeys(names + [name.removesuffix(".weight") for name in renamed]))
