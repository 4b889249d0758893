"""Our own rotated SmoothQuant, and vllm-mlu's plain one."""

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, Literal, Self, get_args

from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from vllm_backend_errors import RefusalError
from vllm_backend_ops.formats.int4 import GROUP, Int4Weight
from vllm_backend_ops.formats.int8 import AffineInt8Weight, Int8Weight
from vllm_backend_plugin.weights.schemes.config import (
    METHOD,
    QuantizedConfig,
    UnsupportedSchemeError,
    with_vllm_names,
)
from vllm_backend_plugin.weights.schemes.mlu import check_keys
from vllm_backend_plugin.weights.schemes.mlu_groups import MluStorage
from vllm_backend_plugin.weights.schemes.parameters import Scheme
from vllm_backend_plugin.weights.schemes.storage import Storage
from vllm_backend_plugin.weights.sources.files import Headers

Inputs = Literal["per_token", "per_tensor"]

FORMAT_VERSION = 4
# Earlier releases can then still read what needs nothing newer.
_INT8_VERSION, _FIRST_INT4_VERSION = 2, 3
# Ours has a name of its own, so that a loader which knows no rotation refuses it.
ROTATED, PLAIN = "RotatedSmoothQuant", "SmoothQuant"
# The tensor that is multiplied into the input.
INPUT_FACTORS = {"per_token": "smooth", "per_tensor": "scale_to_int"}

_FIXED = {"weight_precision": "int8", "activation_precision": "int8", "group_size": 1}
# Despite its name, vllm-mlu still rounds the other linears' inputs. It only leaves them unsmoothed.
_ONLY_EXPERTS = "force_use_weightonly_except_expert"
_READ_KEYS = "input_quant_method", "format_version", "float_modules", "centred_head", _ONLY_EXPERTS
_OF_4_BITS = "weight_precision", "group_size", "int8_modules", "tied_table"


class SmoothQuantConfig(QuantizedConfig):
    def __init__(
        self,
        float_modules: Sequence[str] = (),
        input_quant_method: Inputs = "per_token",
        quant_mode: str = ROTATED,
        centred_head: bool = False,
        weight_bits: int = 8,
        int8_modules: Sequence[str] = (),
        tied_table: bool = False,
        int4_head: bool = False,
    ) -> None:
        """`float_modules` are shell-style patterns for the layers that are not quantized.

        With 4 `weight_bits`, `int8_modules` keep 8, as does the head without `int4_head`. With
        `tied_table`, the head's tensors are stored as the embedding's, which has no others.
        """
        super().__init__()
        self.weight_bits, self.int8_modules = weight_bits, list(int8_modules)
        self.float_modules, self.centred_head = list(float_modules), centred_head
        self.input_quant_method, self.quant_mode = input_quant_method, quant_mode
        self.tied_table, self.int4_head = tied_table, int4_head
        self._smooths_only_experts = False

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        mode, version = config.get("quant_mode", PLAIN), config.get("format_version")
        if version not in (range(1, FORMAT_VERSION + 1) if mode == ROTATED else [None]):
            raise RefusalError(
                f"format_version is {version!r}, and this release reads only {ROTATED} versions "
                f"1 to {FORMAT_VERSION}. Upgrade vllm-backend-plugin."
            )
        if mode not in (ROTATED, PLAIN):
            raise UnsupportedSchemeError(f"quant_mode {mode!r}")
        precision = config.get("weight_precision")
        in_4_bits = (version or 0) >= _FIRST_INT4_VERSION and precision == "int4"
        check_keys(config, "SmoothQuant", (*_READ_KEYS, *(_OF_4_BITS if in_4_bits else ())))
        inputs = config.get("input_quant_method")
        if inputs not in (["per_token"] if in_4_bits else get_args(Inputs)):
            raise UnsupportedSchemeError(f"SmoothQuant with input_quant_method {inputs!r}")
        centred = config.get("centred_head", False)
        read = cls(config.get("float_modules", ()), inputs, mode, centred)  # type: ignore[arg-type]
        if in_4_bits:
            if (size := config.get("group_size")) != GROUP:
                raise UnsupportedSchemeError(f"4-bit SmoothQuant with group_size {size!r}")
            read.weight_bits, read.int8_modules = 4, list(config.get("int8_modules", ()))
            read.tied_table = bool(config.get("tied_table"))
            read.int4_head = version != _FIRST_INT4_VERSION  # whose head always has 8 bits
        read._smooths_only_experts = bool(config.get(_ONLY_EXPERTS))
        return read

    def to_dict(self) -> dict[str, Any]:
        ours: dict[str, Any] = {
            "format_version": _INT8_VERSION,
            "float_modules": self.float_modules,
            "centred_head": self.centred_head,
        }
        if self.weight_bits == 4:
            version = FORMAT_VERSION if self.int4_head else _FIRST_INT4_VERSION
            ours |= {"format_version": version, "weight_precision": "int4"}
            ours |= {"group_size": GROUP, "int8_modules": self.int8_modules}
            ours |= {"tied_table": self.tied_table}
        return {
            "quant_method": METHOD,
            "quant_mode": self.quant_mode,
            "input_quant_method": self.input_quant_method,
            **_FIXED,
            **(ours if self.quant_mode == ROTATED else {}),
            **({_ONLY_EXPERTS: True} if self._smooths_only_experts else {}),
        }

    def for_head(self, headers: Headers) -> QuantizedConfig:
        """Our conversions round a head to int8, whatever the model has."""
        head = SmoothQuantConfig() if self.quant_mode == ROTATED else self
        head.packed_modules_mapping = self.packed_modules_mapping
        return QuantizedConfig.for_head(head, headers)

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        super().apply_vllm_mapper(hf_to_vllm_mapper)
        self.float_modules = with_vllm_names(self.float_modules, hf_to_vllm_mapper)
        self.int8_modules = with_vllm_names(self.int8_modules, hf_to_vllm_mapper)

    def scheme_of(self, name: str, is_head: bool, fused_name: str | None = None) -> Scheme | None:
        plain = self.quant_mode == PLAIN
        if (plain and is_head) or any(fnmatchcase(name, each) for each in self.float_modules):
            return None
        means = {"mean_input", "mean_output"} if is_head and self.centred_head else set()
        keeps_int8 = any(fnmatchcase(name, each) for each in self.int8_modules)
        if self.weight_bits == 4 and not keeps_int8 and (self.int4_head or not is_head):
            return Scheme(Int4Weight, frozenset(means))
        tensors = {INPUT_FACTORS[self.input_quant_method], *(() if plain else ["rotation_block"])}
        if self._smooths_only_experts and ".experts." not in name:
            tensors.discard("smooth")
        static = self.input_quant_method == "per_tensor"
        return Scheme(AffineInt8Weight if static else Int8Weight, frozenset(tensors | means))

    def table_scheme(self) -> Scheme | None:
        return self.scheme_of("lm_head", is_head=True) if self.tied_table else None


class GroupedSmoothQuantConfig(SmoothQuantConfig):
    """vllm-mlu's SmoothQuant with group scales, in every linear or only in the experts."""

    _storage: MluStorage
    _groups_only_experts: bool

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        read = super().from_config(config | {"group_size": 1})
        factor = INPUT_FACTORS[read.input_quant_method]
        read._storage = MluStorage(
            8, config["group_size"], scales="per_channel_scale", factor=factor
        )
        read._groups_only_experts = bool(config.get("only_expert_per_group"))
        return read

    def storage_of(self, module: str) -> Storage | None:
        if ".experts." in module:
            return self._storage
        if self._groups_only_experts:
            return None
        unsmoothed = self._smooths_only_experts and self.input_quant_method == "per_token"
        return replace(self._storage, factor=None) if unsmoothed else self._storage

    def scheme_of(self, name: str, is_head: bool, fused_name: str | None = None) -> Scheme | None:
        scheme, storage = super().scheme_of(name, is_head), self.storage_of(name)
        return storage.scheme if scheme and storage else scheme


def is_smoothquant(quant_config: QuantizationConfig | None) -> bool:
    """Tells whether it is our SmoothQuant, or a vendor's own config that takes that name."""
    return isinstance(quant_config, SmoothQuantConfig) or (
        quant_config is not None and quant_config.get_name() == PLAIN
    )


def is_per_token_smoothquant(quant_config: QuantizationConfig | None) -> bool:
    """Tells whether it is SmoothQuant with an activation scale for each token."""
    inputs = getattr(quant_config, "input_quant_method", None)
    return is_smoothquant(quant_config) and inputs == "per_token"
