"""Checks a config against a GGUF model's tensors, before anything is built from its sizes."""

from collections.abc import Iterator
from typing import Any

from vllm_backend_plugin.quantization.gguf.architectures import architecture_of
from vllm_backend_plugin.quantization.gguf.model import GgufModel
from vllm_backend_plugin.quantization.gguf.tensors import EMBEDDING, HEAD, module_tensors

Shape = tuple[int, ...]


def shape_fault(model: GgufModel, config: dict[str, Any]) -> str | None:
    """Says where the two first disagree, if they do."""
    unchecked = module_tensors(model)
    for module, shape in _weight_shapes(model, config):
        if (module, "weight") not in unchecked:
            return f"there is no tensor for {module}"
        for kind, wanted in ("weight", shape), ("bias", shape[:-1]):
            if (tensor := unchecked.pop((module, kind), None)) and tensor.shape != wanted:
                return f"the shape of {tensor.name} is {list(tensor.shape)}, not {list(wanted)}"
    return next((f"there is no place for {each.name}" for each in unchecked.values()), None)


def _weight_shapes(model: GgufModel, config: dict[str, Any]) -> Iterator[tuple[str, Shape]]:
    width, heads = config["hidden_size"], config["num_attention_heads"]
    head_size = config.get("head_dim") or width // heads
    queries, keys = heads * head_size, (config.get("num_key_value_heads") or heads) * head_size
    inner = config.get("moe_intermediate_size") or config["intermediate_size"]
    experts = config.get("num_experts") or config.get("num_local_experts") or 0
    shapes: dict[str, Shape] = {
        "q_proj": (queries, width),
        "qkv_proj": (queries + 2 * keys, width),
        "o_proj": (width, queries),
        "sinks": (heads,),
        "gate_up_proj": (2 * inner, width),
        "down_proj": (width, inner),
        **dict.fromkeys(["k_proj", "v_proj"], (keys, width)),
        **dict.fromkeys(["q_norm", "k_norm"], (head_size,)),
        **dict.fromkeys(["gate_proj", "up_proj"], (inner, width)),
        **dict.fromkeys(["gate", "router"], (experts, width)),
    }
    for table in [EMBEDDING] if config["tie_word_embeddings"] else [EMBEDDING, HEAD]:
        yield table, (config["vocab_size"], width)
    yield "model.norm", (width,)
    modules = architecture_of(model).modules.values()
    for layer in range(config["num_hidden_layers"]):
        for module in modules:
            stack = (experts,) if ".experts." in module else ()
            shape = shapes.get(module.rpartition(".")[2], (width,))  # The rest are norms.
            yield f"model.layers.{layer}.{module}", (*stack, *shape)
