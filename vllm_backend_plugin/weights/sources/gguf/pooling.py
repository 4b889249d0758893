"""Tells from a GGUF model's `pooling_type` whether it gives embeddings, and how."""

from gguf import PoolingType
from vllm.config.pooler import SequencePoolingType

from vllm_backend_errors import RefusalError
from vllm_backend_models.gguf.model import GgufModel
from vllm_backend_models.gguf.settings import ModelSettings

_POOLING: dict[int, SequencePoolingType | None] = {
    PoolingType.NONE: None,
    PoolingType.MEAN: "MEAN",
    PoolingType.CLS: "CLS",
    PoolingType.LAST: "LAST",
}


def pooling_of(model: GgufModel) -> SequencePoolingType | None:
    number = ModelSettings(model).take("pooling_type", int, PoolingType.NONE.value)
    if number not in _POOLING:
        kind = "a reranker's" if number == PoolingType.RANK else "unknown"
        raise RefusalError(
            f"{model.path} has the pooling_type {number}, which is {kind}. Serve the model's "
            "Hugging Face checkpoint."
        )
    return _POOLING[number]
