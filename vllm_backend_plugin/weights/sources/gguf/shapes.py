"""Checks a config against a GGUF model's tensors, before any memory is taken for its sizes."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers

from vllm_backend_models.gguf.architecture import Architecture
from vllm_backend_models.gguf.model import GgufModel
from vllm_backend_models.gguf.parameters import Shape
from vllm_backend_models.gguf.settings import Config
from vllm_backend_models.gguf.tensor_names import HEAD
from vllm_backend_plugin.weights.sources.gguf.architectures import architecture_of
from vllm_backend_plugin.weights.sources.gguf.tensors import original_parameters

# These change no shape. Obeyed, they could make transformers warn, or fetch a kernel from the hub.
_PLAIN = {
    **dict.fromkeys(["attn_implementation", "experts_implementation"], "eager"),
    **dict.fromkeys(["cache_implementation", "bos_token_id", "eos_token_id"]),
    "pad_token_id": 0,
}


def weightless_model(config: Config) -> transformers.PreTrainedModel | str:
    """Builds transformers' model of that config, or says why there is none."""
    model_class = getattr(transformers, config["architectures"][0])
    if text := config.get("text_config"):
        config = config | {"text_config": text | _PLAIN}
    with TemporaryDirectory() as folder:  # Transformers decodes infinities only from a file.
        Path(folder, "config.json").write_text(json.dumps(config | _PLAIN))
        try:
            with torch.device("meta"):
                return model_class(model_class.config_class.from_pretrained(folder))
        except Exception as error:  # Each class meets impossible sizes with an error of its own.
            return f"its sizes make no model ({' '.join(str(error).split())})"


def shape_fault(model: GgufModel, config: Config) -> str | None:
    """Says where the file first differs from transformers' model of that config, if it does."""
    if isinstance(weightless := weightless_model(config), str):
        return weightless
    unchecked = original_parameters(model)
    for name, shape in _saved_shapes(weightless, architecture_of(model)).items():
        if name not in unchecked and not name.endswith(".bias"):
            return f"there is no tensor for {name}"
        # vLLM has more keys for biases than transformers, so its loader says which must be there.
        module, outputs = name.removesuffix(".weight"), shape[: 2 if ".experts." in name else 1]
        parts = {name: shape, f"{module}.bias": outputs, f"{module}.input_order": shape[-1:]}
        for part, wanted in parts.items():
            if (found := unchecked.pop(part, None)) and found.shape != wanted:
                return f"the shape of {found.stored.name} is {[*found.shape]}, not {[*wanted]}"
    return next((f"there is no place for {each.stored.name}" for each in unchecked.values()), None)


def _saved_shapes(
    model: transformers.PreTrainedModel, architecture: Architecture
) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {}
    for name, tensor in model.state_dict().items():
        is_tied = name == f"{HEAD}.weight" and model.config.tie_word_embeddings
        if is_tied or name.startswith(architecture.dropped):
            continue
        parts = {name: tensor}
        if ".experts." in name:
            turned = architecture.transposed_experts and tensor.ndim == 3
            parts = _projections(name, tensor.mT if turned else tensor)
        for part_name, part in parts.items():
            for ours, saved in architecture.saved_as.items():
                part_name = part_name.replace(ours, saved)
            # Parts that are saved under one name are joined.
            shape, before = tuple(part.shape), shapes.get(part_name)
            shapes[part_name] = (before[0] + shape[0], *shape[1:]) if before else shape
    return shapes


def _projections(name: str, stack: torch.Tensor) -> dict[str, torch.Tensor]:
    """Names a stack of experts as linears are named, with the gate apart from the up projection."""
    module = name.removesuffix("_bias")
    name = f"{module}.{'weight' if module == name else 'bias'}"
    if "gate_up" not in name:
        return {name: stack}
    return {name.replace("gate_up", part): stack.chunk(2, dim=1)[0] for part in ("gate", "up")}
