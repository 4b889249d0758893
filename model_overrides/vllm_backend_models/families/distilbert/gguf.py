"""The files of the `bert` architecture that have no token types."""

from dataclasses import replace

from vllm_backend_models.gguf.architecture import Architecture
from vllm_backend_models.gguf.encoders import EMBEDDINGS, encoder_config, restore_matrices, under
from vllm_backend_models.gguf.settings import Config, ModelSettings

_NAMES = {f"attn_{x}": f"attention.{x}_lin" for x in "qkv"} | {
    "attn_output": "attention.out_lin",
    "attn_output_norm": "sa_layer_norm",
    "ffn_up": "ffn.lin1",
    "ffn_down": "ffn.lin2",
    "layer_output_norm": "output_layer_norm",
}
_HEAD = {"cls": "pre_classifier", "cls.output": "classifier"}


def _config(settings: ModelSettings) -> Config:
    settings.assume("the activation is GELU")
    config = encoder_config(settings)
    return config | {"hidden_dim": config["intermediate_size"]}


EMBEDDER = Architecture(
    {"distilbert": "DistilBertModel"},
    _NAMES,
    _config,
    restore_matrices,
    EMBEDDINGS,
    layers="transformer.layer",
    is_encoder=True,
)
CLASSIFIER = replace(
    EMBEDDER,
    classes={"distilbert": "DistilBertForSequenceClassification"},
    outer_names=under("distilbert", EMBEDDINGS) | _HEAD,
    layers="distilbert.transformer.layer",
)
ARCHITECTURES: dict[str, Architecture] = {}
