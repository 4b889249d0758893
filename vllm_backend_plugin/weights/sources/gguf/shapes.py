"""Checks a config against a GGUF model's tensors, before anything is built from its sizes."""

from collections.abc import Iterator

from vllm_backend_plugin.weights.sources.gguf.architectures import architecture_of
from vllm_backend_plugin.weights.sources.gguf.architectures.common import EMBEDDING, HEAD, Config
from vllm_backend_plugin.weights.sources.gguf.model import GgufModel
from vllm_backend_plugin.weights.sources.gguf.parameters import Shape
from vllm_backend_plugin.weights.sources.gguf.tensors import original_parameters


def shape_fault(model: GgufModel, config: Config) -> str | None:
    """Says where the two first disagree, if they do."""
    unchecked = original_parameters(model)
    for name, shape in _shapes(model, config):
        if name not in unchecked and f"{name}.weight" not in unchecked:
            return f"there is no tensor for {name}"
        outputs = shape[: 2 if ".experts." in name else 1]
        parts = {"": shape, ".weight": shape, ".bias": outputs, ".input_order": shape[-1:]}
        for part, wanted in parts.items():
            if (found := unchecked.pop(name + part, None)) and found.shape != wanted:
                return f"the shape of {found.stored.name} is {[*found.shape]}, not {[*wanted]}"
    return next((f"there is no place for {each.stored.name}" for each in unchecked.values()), None)


def _shapes(model: GgufModel, config: Config) -> Iterator[tuple[str, Shape]]:
    architecture = architecture_of(model)
    for table in [EMBEDDING] if config["tie_word_embeddings"] else [EMBEDDING, HEAD]:
        yield table, (config["vocab_size"], config["hidden_size"])
    yield from architecture.outer_shapes(config).items()
    for layer in range(config["num_hidden_layers"]):
        for name, shape in architecture.layer_shapes(config, layer).items():
            yield f"model.layers.{layer}.{name}", shape
