from typing import Any

from vllm_backend_models.blocks.norm import LastNorm
from vllm_backend_models.blocks.summed_embeddings import SummedEmbeddings
from vllm_backend_models.mixers.encoder_attention import EncoderAttention
from vllm_backend_models.spec import Family, Layer, Mlp, Residual


def _layer(config: Any, _index: int) -> Layer:
    gated = config.hidden_act == "silu"
    return Layer(
        EncoderAttention("attn", output="out_proj"),
        Mlp(config.hidden_act, up="gate_up_proj" if gated else "up_proj", gated=gated),
        input_norm=None,
        post_norm="attn_ln",
        residual=Residual(after_norm=True),
        ending=LastNorm("mlp_ln"),
    )


FAMILY = Family(
    "NomicBERT",
    architectures=("NomicBertModel",),
    layer=_layer,
    decoder="",
    summed_embeddings=SummedEmbeddings(positions=None),
    layers="encoder.layers",
    final_norm=None,
    inexpressible_options=("moe_every_n_layers",),
)
