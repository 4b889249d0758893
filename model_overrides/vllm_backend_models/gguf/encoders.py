"""What the mappings of text encoders, and of classifiers, share."""

from collections.abc import Mapping
from dataclasses import replace

from vllm_backend_models.gguf.header import Strings
from vllm_backend_models.gguf.model import GgufModel
from vllm_backend_models.gguf.parameters import Parameters
from vllm_backend_models.gguf.settings import KV_HEADS, Config, ModelSettings

CLASSIFIER = "cls.output.weight"
EMBEDDINGS = {
    "token_embd": "embeddings.word_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "position_embd": "embeddings.position_embeddings",
    "token_embd_norm": "embeddings.LayerNorm",
}
_IN_FLOATS = "token_types.weight", "position_embd.weight", "cls.weight", CLASSIFIER


def encoder_config(settings: ModelSettings) -> Config:
    heads = settings.size("attention.head_count")
    if settings.size(KV_HEADS, heads) != heads:
        raise settings.refusal(KV_HEADS)
    settings.ignore("attention.key_length")  # The tensors' shapes are checked.
    settings.ignore("attention.layer_norm_rms_epsilon")  # The converter copies the other here.
    return {
        "hidden_size": settings.size("embedding_length"),
        "intermediate_size": settings.size("feed_forward_length"),
        "num_hidden_layers": settings.size("block_count"),
        "num_attention_heads": heads,
        "max_position_embeddings": settings.size("context_length"),
        "layer_norm_eps": settings.above(0, "attention.layer_norm_epsilon"),
    } | label_config(settings)


def classifies(model: GgufModel) -> bool:
    return CLASSIFIER in model.tensors


def label_config(settings: ModelSettings) -> Config:
    """Names a classifier's labels. Early files have none, and embedders may have unused ones."""
    settings.ignore(key := "classifier.output_labels")
    if not (classifier := settings.model.tensors.get(CLASSIFIER)):
        return {}
    if settings.has(key):
        labels = settings.take(key, Strings).read()
    else:
        labels = [f"LABEL_{index}" for index in range(_rows(classifier.shape))]
    return {"id2label": {str(index): label for index, label in enumerate(labels)}}


def type_count(model: GgufModel) -> int:
    return _rows(types.shape) if (types := model.tensors.get("token_types.weight")) else 0


def _rows(shape: tuple[int, ...]) -> int:
    """Counts a matrix's rows. llama-quantize stores a matrix of one row as a vector."""
    return shape[0] if len(shape) > 1 else 1


def restore_matrices(parameters: Parameters, _: ModelSettings) -> None:
    """Gives the small tables and the head in floats, without letting them decide the dtype."""
    for name, parameter in parameters.items():
        if parameter.stored.name in _IN_FLOATS:
            matrix = parameter.widened().reshaped(_rows(parameter.shape), parameter.shape[-1])
            parameters[name] = replace(matrix, is_widened=False)


def under(parent: str, names: Mapping[str, str]) -> dict[str, str]:
    return {stored: f"{parent}.{name}" for stored, name in names.items()}
