"""Reads a GGUF model's tensors under the names, and in the order of rows, that its original has."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from vllm_backend_errors import RefusalError
from vllm_backend_models.gguf.architecture import layer_count
from vllm_backend_models.gguf.fusing import make_fusable, with_qkv_apart
from vllm_backend_models.gguf.model import GgufModel, open_model
from vllm_backend_models.gguf.parameters import Parameter, Parameters
from vllm_backend_models.gguf.rotary import ROTARY_FACTORS
from vllm_backend_models.gguf.settings import ModelSettings
from vllm_backend_models.gguf.tensor_names import original_name
from vllm_backend_models.spec import MtpPaths
from vllm_backend_plugin.weights.sources.gguf.architectures import architecture_of
from vllm_backend_plugin.weights.sources.gguf.pooling import DENSE_LAYERS
from vllm_backend_plugin.weights.sources.gguf.projectors import is_projector, projector_parameters

_IN_LAYER = re.compile(r"blk\.(\d+)\.(.+)")
_MTP = {f"nextn.{name}": name for name in ("enorm", "hnorm", "eh_proj")}
_MTP["nextn.shared_head_norm"] = "shared_head.norm"
_COPIED_TABLES = ".nextn.embed_tokens.weight", ".nextn.shared_head_head.weight"


def original_parameters(model: GgufModel) -> Parameters:
    """Returns the original checkpoint's parameters. A layer's experts stay stacked as one."""
    names, settings = architecture_of(model).names, ModelSettings(model)
    # The last layers may only draft further tokens, and are no part of the model's own answer.
    drafting = range(layer_count(settings), settings.size("block_count"))
    elsewhere = {*ROTARY_FACTORS, *DENSE_LAYERS}  # They go in the model's folder.
    own = (x for x in model.tensors if x not in elsewhere and _layer_of(x) not in drafting)
    return _restored(model, own, names)


def mtp_parameters(model: GgufModel, paths: MtpPaths) -> Parameters:
    """Returns the parameters of the file's first MTP head, under these `paths`."""
    layer = layer_count(ModelSettings(model))
    own = (x for x in model.tensors if _layer_of(x) == layer and not x.endswith(_COPIED_TABLES))
    # llama.cpp's converter gives every head DeepSeek's names before it changes any values.
    found = _restored(model, own, {**architecture_of(model).names, **_MTP})
    moves = sorted(zip(MtpPaths().after(layer), paths, strict=True), reverse=True)

    def renamed(name: str) -> str:
        return next(new + name.removeprefix(old) for old, new in moves if name.startswith(old))

    return Parameters({renamed(name): each for name, each in found.items()})


def _layer_of(name: str) -> int | None:
    return int(match[1]) if (match := _IN_LAYER.fullmatch(name)) else None


def _restored(model: GgufModel, names: Iterable[str], in_layers: Mapping[str, str]) -> Parameters:
    architecture, settings, found = architecture_of(model), ModelSettings(model), Parameters()
    tensors = [model.tensors[name] for name in names]
    if "attn_q" in in_layers:
        tensors = [part for each in tensors for part in with_qkv_apart(each, settings)]
    for tensor in tensors:
        if match := _IN_LAYER.fullmatch(tensor.name):
            parent = f"{architecture.layers}.{int(match[1])}."
            own = original_name(match[2], in_layers)
        else:
            parent, own = "", original_name(tensor.name, architecture.outer_names)
        if own is None:
            raise RefusalError(
                f"{tensor.path} holds {tensor.name}, which vllm-backend-plugin cannot read from "
                "GGUF for this architecture. Serve the model's Hugging Face checkpoint."
            )
        found[parent + own] = Parameter.of(tensor)
    found.split("experts.gate_up_proj", "experts.gate_proj", "experts.up_proj")
    make_fusable(found)
    architecture.restore(found, settings)
    return found


@dataclass(frozen=True)
class _Slice:
    """One tensor of the original checkpoint, which may be one expert's share of a stack."""

    parameter: Parameter
    expert: int | None = None

    def get_dtype(self) -> str:
        return "U8" if self.parameter.is_quantized else self.parameter.type_name

    def get_shape(self) -> list[int]:
        shape = list(self.parameter.shape[self.expert is not None :])
        return [*shape[:-1], size] if (size := self.parameter.row_bytes) else shape

    def read(self) -> Tensor:
        return self.parameter.read(self.expert)


class GgufShard(AbstractContextManager["GgufShard"]):
    """One of a model's files, with the methods that the loaders use of a safetensors file."""

    def __init__(self, path: Path, mtp: MtpPaths | None = None) -> None:
        """With the paths of an `mtp` head, it holds that head in place of the model."""
        if is_projector(model := open_model(path)):
            slices = _slices(Parameters() if mtp else projector_parameters(model))
        else:
            slices = _slices(mtp_parameters(model, mtp) if mtp else original_parameters(model))
        self._slices = {name: each for name, each in slices if each.parameter.stored.path == path}

    def __exit__(self, *_: Any) -> None:
        """Does nothing, since each read opens the file."""

    def keys(self) -> list[str]:
        return list(self._slices)

    def headers(self) -> dict[str, dict[str, Any]]:
        slices = self._slices.items()
        return {name: {"shape": x.get_shape(), "dtype": x.get_dtype()} for name, x in slices}

    def get_slice(self, name: str) -> _Slice:
        return self._slices[name]

    def get_tensor(self, name: str) -> Tensor:
        return self._slices[name].read()


def _slices(parameters: Parameters) -> Iterator[tuple[str, _Slice]]:
    for name, parameter in parameters.items():
        module, _, kind = name.rpartition(".")
        name = f"{module}.q{kind}" if parameter.is_quantized else name
        parent, is_stack, own = name.partition(".experts.")
        if is_stack:
            for expert in range(parameter.shape[0]):
                yield f"{parent}.experts.{expert}.{own}", _Slice(parameter, expert)
        else:
            yield name, _Slice(parameter)
