"""Reads a LoRA adapter from GGUF, and writes it as the PEFT adapter that it was made from."""

import json
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

from vllm_backend_errors import RefusalError
from vllm_backend_models.gguf.architecture import Architecture
from vllm_backend_models.gguf.header import DamagedFileError
from vllm_backend_models.gguf.model import GgufModel
from vllm_backend_models.gguf.parameters import Parameter, Parameters, Shape
from vllm_backend_models.gguf.tensor_names import EMBEDDING
from vllm_backend_plugin.weights.sources.gguf.architectures import ARCHITECTURES

_FACTOR = re.compile(r"(?:blk\.(?P<layer>\d+)\.)?(?P<module>.+)\.weight\.(?P<factor>lora_[ab])")


def write_as_peft(adapter: GgufModel, base: Any, folder: Path, decoder: str = "model") -> None:
    """`base` is the served model's text config, and `decoder` is the path that has its layers."""
    architecture = _architecture(adapter, base)
    factors = _factors(adapter, architecture)
    architecture.restore_adapter(factors, base)
    modules = list(dict.fromkeys(name.rpartition(".")[0] for name in factors))
    shapes = _weight_shapes(architecture, base)
    if not 0 <= (alpha := adapter.setting("adapter.lora.alpha", float, 0.0)) < torch.inf:
        raise adapter.invalid("adapter.lora.alpha", "a number of at least 0")
    tensors: dict[str, torch.Tensor] = {}
    largest_rank = 0
    for module in modules:
        a, b = factors[f"{module}.lora_a"], factors[f"{module}.lora_b"]
        rank = _checked_rank(adapter, a, b, module == EMBEDDING, shapes.get(module))
        largest_rank = max(largest_rank, rank)
        # Each matrix may have its own rank, so its scale is folded in. An alpha of 0 means 1.
        first, second = a.read(None), b.read(None) * (alpha / rank or 1)
        if not (first.isfinite().all() and second.isfinite().all()):
            raise DamagedFileError(adapter.path, f"its change of {module} is not finite")
        key = "base_model.model." + re.sub(r"^model\b", decoder, module)
        if module == EMBEDDING:
            tensors |= {f"{key}.lora_embedding_A": first.T, f"{key}.lora_embedding_B": second}
        else:
            tensors |= {f"{key}.lora_A.weight": first, f"{key}.lora_B.weight": second}
    config = {
        "r": largest_rank,
        "lora_alpha": largest_rank,
        "target_modules": modules,
        "alora_invocation_tokens": adapter.integers("adapter.alora.invocation_tokens", []),
    }
    save_file({x: y.contiguous() for x, y in tensors.items()}, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config))


def _architecture(adapter: GgufModel, base: Any) -> Architecture:
    if adapter.setting("adapter.type", str, "") != "lora" or not adapter.tensors:
        raise RefusalError(
            f"{adapter.path} is no LoRA adapter. Name a file that convert_lora_to_gguf.py wrote."
        )
    architecture = ARCHITECTURES.get(adapter.architecture)
    if architecture and architecture.is_encoder:
        raise RefusalError(
            f"{adapter.path} is an encoder's adapter, and only a decoder's is read from GGUF. "
            "Merge the adapter into the model."
        )
    if not architecture or base.model_type not in architecture.classes:
        cause = f"its architecture is {adapter.architecture}, and the model's is {base.model_type}"
        raise _another_base(adapter, cause)
    return architecture


def _factors(adapter: GgufModel, architecture: Architecture) -> Parameters:
    """Names each matrix by its module in the checkpoint, followed by `.lora_a` or `.lora_b`."""
    factors = Parameters()
    for name, stored in adapter.tensors.items():
        if not (found := _FACTOR.fullmatch(name)) or len(stored.shape) != 2:
            raise RefusalError(
                f"{adapter.path} changes {name}, and norms and routed experts take no LoRA. Merge "
                "the adapter into the model."
            )
        if not {f"{name[:-1]}a", f"{name[:-1]}b"} <= adapter.tensors.keys():
            raise DamagedFileError(adapter.path, f"{name} lacks its other matrix")
        parent = f"model.layers.{int(found['layer'])}." if found["layer"] else ""
        known = architecture.names if parent else architecture.outer_names
        module = known.get(found["module"], found["module"])
        factors[f"{parent}{module}.{found['factor']}"] = Parameter.of(stored).widened()
    return factors


def _weight_shapes(architecture: Architecture, base: Any) -> dict[str, Shape]:
    """Gives each module's shape, also of those on other stages and ranks."""
    model_class = getattr(transformers, architecture.classes[base.model_type])
    config = model_class.config_class.from_dict(base.to_dict(), attn_implementation="eager")
    with torch.device("meta"):
        weights = model_class(config).state_dict()
    shapes = {}
    for name, weight in weights.items():
        for ours, saved in architecture.saved_as.items():
            name = name.replace(ours, saved)
        shapes[name.removesuffix(".weight")] = tuple(weight.shape)
    return shapes


def _checked_rank(
    adapter: GgufModel, a: Parameter, b: Parameter, is_table: bool, wanted: Shape | None
) -> int:
    name = a.stored.name.removesuffix(".lora_a")
    (rank, inputs), (outputs, other_rank) = a.shape[:: -1 if is_table else 1], b.shape
    if rank != other_rank:
        raise DamagedFileError(adapter.path, f"the two matrices of {name} differ in rank")
    if wanted is None:
        raise _another_base(adapter, f"it changes {name}, which the model lacks")
    if (shape := (inputs, outputs) if is_table else (outputs, inputs)) != wanted:
        raise _another_base(adapter, f"its {name} is {[*shape]}, and the model's is {[*wanted]}")
    return rank


def _another_base(adapter: GgufModel, cause: str) -> RefusalError:
    return RefusalError(
        f"{adapter.path} is an adapter for another model: {cause}. Serve the model that it was "
        "trained on."
    )
