from typing import Any

from vllm_backend_models.blocks.summed_embeddings import SummedEmbeddings
from vllm_backend_models.mixers.encoder_attention import EncoderAttention
from vllm_backend_models.spec import Family, Layer, Mlp


def _drop_the_masked_head(config: Any) -> None:
    """Serves the masked-LM checkpoint as a plain encoder, since vLLM has no class for it."""
    if config.architectures == ["ModernBertForMaskedLM"]:
        config.architectures = ["ModernBertModel"]


FAMILY = Family(
    "ModernBERT",
    architectures=(
        "ModernBertModel",
        "ModernBertForMaskedLM",
        "ModernBertForSequenceClassification",
    ),
    layer=lambda config, index: Layer(
        EncoderAttention("attn", "Wqkv", "Wo"),
        Mlp(config.hidden_activation, up="Wi", down="Wo"),
        input_norm="attn_norm" if index else None,  # The embeddings have just been normed.
        post_norm="mlp_norm",
    ),
    other_decoders=("",),
    summed_embeddings=SummedEmbeddings(
        tokens="tok_embeddings", types=None, positions=None, norm="norm"
    ),
    layers="encoder_layer.layers",
    final_norm="final_norm",
    amend_config={"modernbert": _drop_the_masked_head},
    tensor_parallel=False,  # vLLM splits the projections, but gives each rank every head.
)
