"""The `bert` architecture, to which RoBERTa, XLM-RoBERTa and DistilBERT convert too.

The converter drops the positions before RoBERTa's first, and RoBERTa's classifier does what BERT's
pooler and classifier do. So what is left of a RoBERTa is a BERT.
"""

from dataclasses import replace

import torch
from vllm.logger import init_logger

from vllm_backend_models.families.distilbert import gguf as distilbert
from vllm_backend_models.gguf.architecture import Architecture
from vllm_backend_models.gguf.encoders import (
    EMBEDDINGS,
    classifies,
    encoder_config,
    restore_matrices,
    type_count,
    under,
)
from vllm_backend_models.gguf.model import GgufModel
from vllm_backend_models.gguf.parameters import Parameters
from vllm_backend_models.gguf.settings import Config, ModelSettings

logger = init_logger(f"vllm.{__name__}")

_POOLER, _SHRINKING = "bert.pooler.dense", 2.0**-12
_NAMES = {
    "attn_q": "attention.self.query",
    "attn_k": "attention.self.key",
    "attn_v": "attention.self.value",
    "attn_output": "attention.output.dense",
    "attn_output_norm": "attention.output.LayerNorm",
    "ffn_up": "intermediate.dense",
    "ffn_down": "output.dense",
    "layer_output_norm": "output.LayerNorm",
}


def _config(settings: ModelSettings) -> Config:
    settings.assume("the activation is GELU")
    return encoder_config(settings) | {"type_vocab_size": type_count(settings.model)}


def _classifier_config(settings: ModelSettings) -> Config:
    if "cls.weight" not in settings.model.tensors:
        logger.warning(
            "%s lacks BERT's pooler, which llama.cpp's converter drops. It is served without one, "
            "as llama.cpp serves it, so its scores differ from the original's. For those, serve "
            "the model's Hugging Face checkpoint.",
            settings.model.path.name,
        )
    return _config(settings)


def _restore_classifier(parameters: Parameters, settings: ModelSettings) -> None:
    """Stands in for a dropped pooler with one that shrinks its inputs, which tanh then keeps."""
    restore_matrices(parameters, settings)
    if f"{_POOLER}.weight" in parameters:
        return
    classifier = parameters["classifier.weight"]
    width = classifier.shape[1]
    parameters["classifier.weight"] = classifier.changed(lambda weight: weight / _SHRINKING)
    parameters[f"{_POOLER}.weight"] = replace(
        classifier, shape=(width, width), read=lambda _: _SHRINKING * torch.eye(width)
    )
    parameters[f"{_POOLER}.bias"] = replace(
        classifier, shape=(width,), read=lambda _: torch.zeros(width)
    )


def _adopt(original: Config) -> Config:
    if original.get("model_type") not in ("roberta", "xlm-roberta", "camembert"):
        return original
    positions = original.get("max_position_embeddings", 0) - original.get("pad_token_id", 1) - 1
    return original | {"model_type": "bert", "max_position_embeddings": positions}


def _variant(model: GgufModel) -> Architecture | None:
    if not type_count(model):
        return distilbert.CLASSIFIER if classifies(model) else distilbert.EMBEDDER
    return _CLASSIFIER if classifies(model) else None


_EMBEDDER = Architecture(
    {"bert": "BertModel"},
    _NAMES,
    _config,
    restore_matrices,
    EMBEDDINGS,
    layers="encoder.layer",
    is_encoder=True,
    dropped=("pooler.",),
    variant=_variant,
    adopt=_adopt,
)
_CLASSIFIER = replace(
    _EMBEDDER,
    classes={"bert": "BertForSequenceClassification"},
    config=_classifier_config,
    restore=_restore_classifier,
    outer_names=under("bert", EMBEDDINGS) | {"cls": _POOLER, "cls.output": "classifier"},
    layers="bert.encoder.layer",
)
ARCHITECTURES = {"bert": _EMBEDDER}
