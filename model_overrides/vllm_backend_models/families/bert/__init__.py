from typing import Any

from vllm_backend_models.blocks.norm import LastNorm
from vllm_backend_models.blocks.summed_embeddings import SummedEmbeddings
from vllm_backend_models.mixers.encoder_attention import EncoderAttention
from vllm_backend_models.spec import Family, Layer, Mlp, Residual


def _layer(config: Any, _index: int) -> Layer:
    """Describes a post-norm layer, which norms each branch's sum with the residual."""
    return Layer(
        EncoderAttention("attention", "self.qkv_proj", "output.dense", "self.attn", rotary=None),
        Mlp(config.hidden_act, "", "intermediate.dense", "output.dense", gated=False),
        input_norm=None,
        post_norm="attention.output.LayerNorm",
        residual=Residual(after_norm=True),
        ending=LastNorm("output.LayerNorm"),
    )


FAMILY = Family(
    "BERT",
    architectures=("BertModel", "BertForSequenceClassification", "BertForTokenClassification"),
    layer=_layer,
    other_decoders=("bert",),
    summed_embeddings=SummedEmbeddings(),
    layers="encoder.layer",
    final_norm=None,
)
