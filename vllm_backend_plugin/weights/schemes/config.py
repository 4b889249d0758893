"""What the `quantization_config` of every kind of checkpoint has in common."""

import re
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from copy import copy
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

from vllm_backend_errors import RefusalError
from vllm_backend_models.projections import fused_with
from vllm_backend_ops.formats.grouped import GroupedWeight
from vllm_backend_plugin.weights.cache.checksums import is_int8_weight
from vllm_backend_plugin.weights.schemes.method import QuantizedMethod
from vllm_backend_plugin.weights.schemes.parameters import Scheme
from vllm_backend_plugin.weights.schemes.storage import Storage, repacked
from vllm_backend_plugin.weights.sources.files import Headers

METHOD, METHOD_4_BITS = "smoothquant", "smoothquant_w4a8"
METHODS = METHOD, METHOD_4_BITS
FLOAT_DTYPES = "F32", "F16", "BF16"
_GROUPED = Scheme(GroupedWeight)
_STACK = re.compile(r"(.*)\.(experts\.down_proj|output_linear\.weight)")


class UnsupportedSchemeError(RefusalError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"vllm-backend-plugin has no kernels for {what}. Serve the float checkpoint, with "
            "--quantization smoothquant for int8."
        )


class QuantizedConfig(QuantizationConfig):
    weight_bits = 8
    flags: ClassVar[tuple[str, ...]] = ()
    """The values of `--quantization` by which vLLM's users know this format."""
    stored_names: ClassVar[Mapping[str, str]] = {}
    """What the format calls each tensor of a weight format, where that differs."""
    float_tables: frozenset[str] = frozenset()
    """Names the tables that stay in floats beside a quantized one, such as BERT's of positions."""
    _float_experts: frozenset[str] = frozenset()
    """The blocks whose experts are stacked in float, since quantizers skip all but linears."""
    _modules: frozenset[str] = frozenset()
    """The modules that have a tensor in the checkpoint."""
    _stored_in_float: frozenset[str] = frozenset()
    """Modules that are float, whatever the settings say."""
    _floats_in_rows: frozenset[str] = frozenset()
    """Float projections that are fused with grouped ones, and so become grouped rows."""

    @abstractmethod
    def scheme_of(self, name: str, is_head: bool, fused_name: str | None = None) -> Scheme | None:
        """Returns the scheme of one projection, or None if it is float.

        `fused_name` is that of the linear which vLLM runs it in, as a checkpoint may store it too.
        """

    def table_scheme(self) -> Scheme | None:
        """Returns the embedding's scheme, if its table is quantized. A tied head shares it."""
        return None

    def storage_of(self, module: str) -> Storage | None:
        """Says how a quantized linear of this name is stored, if it must be repacked."""
        return None

    def stored_linears(self, headers: Headers) -> dict[str, Storage]:
        """Finds the linears that are to be repacked."""
        packed = (name for name, header in headers.items() if self.is_packed(name, header["dtype"]))
        modules = dict.fromkeys(name.rpartition(".")[0] for name in packed)
        quantized = (module for module in modules if module not in self._floats_in_rows)
        return {module: storage for module in quantized if (storage := self.storage_of(module))}

    def examine(self, headers: Headers) -> None:
        """Notes the checkpoint's modules before workers start, and refuses incomplete linears."""
        stacks = {}
        for name, header in headers.items():
            is_float = header["dtype"] in FLOAT_DTYPES
            if stack := len(header["shape"]) == 3 and _STACK.fullmatch(name):
                stacks[f"{stack[1]}.experts.down_proj"] = is_float
            if name.endswith(".attention.wq.weight") and not is_float:
                raise RefusalError(
                    "It is quantized in Mistral's own layout, whose rows vLLM reorders only in "
                    "float. Serve its Hugging Face layout, or the float checkpoint."
                )
        if not all(stacks.values()):
            raise UnsupportedSchemeError("quantized experts that are stacked in one tensor")
        self._float_experts = _blocks_of(stacks)
        parts = defaultdict(set)
        for module, _, part in (name.rpartition(".") for name in headers):
            parts[module].add(part)
        self._modules = frozenset(parts)
        linears = self.stored_linears(headers)
        grouped = (module for module, storage in linears.items() if storage.scheme == _GROUPED)
        self._floats_in_rows = frozenset(
            other
            for module in grouped
            for other in fused_with(module)
            if headers.get(f"{other}.weight", {}).get("dtype") in FLOAT_DTYPES
        )
        for module, storage in linears.items():
            if missing := storage.missing(parts[module]):
                raise RefusalError(
                    f"{module} has no tensor for {' or '.join(missing)}. Copy or quantize the "
                    "model again."
                )

    def for_head(self, headers: Headers) -> "QuantizedConfig":
        """Returns the config of a drafting head with these tensors.

        Quantizers often leave a head in float without saying so, since they never load it.
        """
        floats = (name for name, each in headers.items() if each["dtype"] in FLOAT_DTYPES)
        head = copy(self)
        head._stored_in_float = frozenset(name.removesuffix(".weight") for name in floats)
        return head

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        stacks = (f"{block}.experts.down_proj" for block in self._float_experts)
        self._float_experts = _blocks_of(with_vllm_names(stacks, hf_to_vllm_mapper))
        self._modules = frozenset(with_vllm_names(self._modules, hf_to_vllm_mapper))
        self._floats_in_rows = frozenset(with_vllm_names(self._floats_in_rows, hf_to_vllm_mapper))

    def is_packed(self, name: str, dtype: str) -> bool:
        """Tells whether a stored tensor ends up in a `qweight` alone, which later starts map."""
        module, _, part = name.rpartition(".")
        if part == "weight":
            return dtype.startswith(("I", "U", "F8")) or module in self._floats_in_rows
        storage = self.storage_of(module)
        return part in storage.packed_parts if storage else is_int8_weight(name, dtype)

    def translate(self, stored: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Turns the checkpoint's tensors into the weight formats'. It may join several."""
        joined = repacked(stored, self.storage_of, self._floats_in_rows)
        return filter(None, starmap(self.translated, joined))

    def translated(self, name: str, tensor: Tensor) -> tuple[str, Tensor] | None:
        """Renames a stored tensor for its weight format. Returns None for one that is unused."""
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
        if prefix.partition(".experts.")[0] in self._float_experts:
            return None
        is_head, parts = isinstance(layer, ParallelLMHead), self.parts_of(prefix)
        if self._stored_in_float.issuperset(parts):
            return None
        # Where keys serve as values, as in Gemma4, one part is not stored at all.
        parts = [part for part in parts if part in self._modules] or parts
        first, *others = (
            _GROUPED if part in self._floats_in_rows else self.scheme_of(part, is_head, prefix)
            for part in parts
        )
        if any(scheme != first for scheme in others):
            raise RefusalError(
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


def _blocks_of(experts: Iterable[str]) -> frozenset[str]:
    return frozenset(name.partition(".experts.")[0] for name in experts)


def require_zeros(tensor: Tensor) -> None:
    if tensor.any():
        raise RefusalError("It is not all zero, but the config says that the layer is symmetric.")


def with_vllm_names(names: Iterable[str], mapper: Any) -> list[str]:
    """Returns the module names, and also what vLLM renames them to."""
    names = list(names)
    renamed = mapper.apply_list([f"{name}.weight" for name in names])
    return list(dict.fromkeys(names + [name.removesuffix(".weight") for name in renamed]))
