"""Says what follows a GGUF model's last layer, in the files that sentence-transformers keeps."""

import json
from typing import Any

from gguf import PoolingType
from safetensors.torch import save

from vllm_backend_errors import RefusalError
from vllm_backend_models.gguf.encoders import classifies
from vllm_backend_models.gguf.model import GgufModel
from vllm_backend_models.gguf.parameters import Parameter
from vllm_backend_models.gguf.settings import ModelSettings

DENSE_LAYERS = "dense_2.weight", "dense_2.bias", "dense_3.weight"
POOLING_SETTINGS = (
    "pooling_type",
    "embedding_length_out",
    *(f"dense_{index}_feat_{end}" for index in (2, 3) for end in ("in", "out")),
)
RERANK_TEMPLATE = "tokenizer.chat_template.rerank"
_MODES = {PoolingType.MEAN: "mean", PoolingType.CLS: "cls", PoolingType.LAST: "lasttoken"}


def pooling_mode(model: GgufModel) -> str | None:
    """Returns an embedder's mode. A classifier pools as its family does."""
    number = ModelSettings(model).take("pooling_type", int, PoolingType.NONE.value)
    if number == PoolingType.NONE or classifies(model):
        return None
    if number not in _MODES:
        fault = (
            "a reranker's, but it has no classifier" if number == PoolingType.RANK else "unknown"
        )
        raise RefusalError(
            f"{model.path} has the pooling_type {number}, which is {fault}. Serve the model's "
            "Hugging Face checkpoint."
        )
    return _MODES[PoolingType(number)]


def pipeline_files(model: GgufModel) -> dict[str, bytes]:
    """Returns each file's contents by its path. A model that generates has none."""
    if mode := pooling_mode(model):
        return _embedder_files(model, mode)
    if dense := next((name for name in DENSE_LAYERS if name in model.tensors), None):
        raise RefusalError(
            f"{model.path} holds {dense}, but no pooling_type for it to follow. Serve the model's "
            "Hugging Face checkpoint."
        )
    return _reranker_files() if classifies(model) and RERANK_TEMPLATE in model.metadata else {}


def _embedder_files(model: GgufModel, mode: str) -> dict[str, bytes]:
    pooling = {
        "word_embedding_dimension": ModelSettings(model).size("embedding_length"),
        "pooling_mode": mode,
    }
    modules, files = {"": "Transformer", "1_Pooling": "Pooling"}, {}
    files["1_Pooling/config.json"] = _json(pooling)
    for index in 2, 3:
        stored = {kind: model.tensors.get(f"dense_{index}.{kind}") for kind in ("weight", "bias")}
        if weight := stored["weight"]:
            modules[path := f"{index}_Dense"] = "Dense"
            sizes = {"out_features": weight.shape[0], "in_features": weight.shape[-1]}
            plain = {"bias": bool(stored["bias"]), "activation_function": "torch.nn.Identity"}
            files[f"{path}/config.json"] = _json(sizes | plain)
            floats = {kind: Parameter.of(x).widened() for kind, x in stored.items() if x}
            tensors = {f"linear.{kind}": each.read(None) for kind, each in floats.items()}
            files[f"{path}/model.safetensors"] = save(tensors)
    return files | _module_list(modules | {"4_Normalize": "Normalize"})


def _reranker_files() -> dict[str, bytes]:
    """Describes a reranker whose query and document go through a template."""
    output = {"method": "forward", "method_output_name": "logits"}
    transformer = {
        "transformer_task": "sequence-classification",
        "module_output_name": "scores",
        "modality_config": {"text": output, "message": output | {"format": "flat"}},
        "processing_kwargs": {"chat_template": {"chat_template": "rerank"}},
    }
    return _module_list({"": "Transformer"}) | {
        "config_sentence_transformers.json": _json({"model_type": "CrossEncoder"}),
        "sentence_bert_config.json": _json(transformer),
    }


def _module_list(kinds: dict[str, str]) -> dict[str, bytes]:
    modules = [
        {"path": path, "type": f"sentence_transformers.models.{kind}"}
        for path, kind in kinds.items()
    ]
    return {"modules.json": _json(modules)}


def _json(value: Any) -> bytes:
    return json.dumps(value, indent=2).encode()
