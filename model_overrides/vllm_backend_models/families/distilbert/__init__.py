"""DistilBERT, which is BERT under other names, and without token types."""

from typing import Any, ClassVar

import torch
from vllm.model_executor.models.interfaces import SupportsCrossEncoding
from vllm.model_executor.models.utils import WeightsMapper

from vllm_backend_models.blocks.norm import LastNorm
from vllm_backend_models.blocks.summed_embeddings import SummedEmbeddings
from vllm_backend_models.building.encoder import DefinedEncoder
from vllm_backend_models.mixers.encoder_attention import EncoderAttention
from vllm_backend_models.spec import Family, Layer, Mlp, Residual

_HEADS = "Model", "ForMaskedLM", "ForSequenceClassification", "ForTokenClassification"


def _layer(config: Any, _index: int) -> Layer:
    return Layer(
        EncoderAttention("attention", output="out_lin", rotary=None),
        Mlp(config.activation, "ffn", "lin1", "lin2", gated=False),
        input_norm=None,
        post_norm="sa_layer_norm",
        residual=Residual(after_norm=True),
        ending=LastNorm("output_layer_norm"),
    )


def _add_berts_keys(config: Any) -> None:
    config.intermediate_size, config.layer_norm_eps = config.hidden_dim, 1e-12


FAMILY = Family(
    "DistilBERT",
    architectures=tuple(f"DistilBert{head}" for head in _HEADS),
    layer=_layer,
    decoder="distilbert",
    summed_embeddings=SummedEmbeddings(types=None),
    layers="transformer.layer",
    final_norm=None,
    definition=f"{__name__}:DistilBertEncoder",
    reranker_definition=f"{__name__}:DistilBertReranker",
    amend_config={"distilbert": _add_berts_keys},
)


class DistilBertEncoder(DefinedEncoder):
    family = FAMILY
    sequence_head = "pre_classifier", torch.relu, "classifier"
    packed_modules_mapping: ClassVar = {"qkv_proj": ["q_lin", "k_lin", "v_lin"]}
    hf_to_vllm_mapper: ClassVar = WeightsMapper(
        orig_to_new_substr={"position_ids": None},
        orig_to_new_prefix={
            "embeddings.": "distilbert.embeddings.",
            "transformer.": "distilbert.transformer.",
            "vocab_": None,  # the head for masked words
        },
    )


class DistilBertReranker(DistilBertEncoder, SupportsCrossEncoding):
    """Scores a pair of texts as one passage."""
