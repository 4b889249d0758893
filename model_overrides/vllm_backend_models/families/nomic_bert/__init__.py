from typing import Any

from vllm_backend_errors import RefusalError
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


def _add_published_keys(config: Any) -> None:
    """vLLM reads the keys of the first published config, which transformers does not write."""
    if hasattr(config, "activation_function"):
        return  # It has them, and a checkpoint's own config class lacks those of transformers.
    if config.hidden_act != "silu":
        raise RefusalError(
            f"This NomicBERT gates its MLP with {config.hidden_act}, and vLLM has only silu. "
            "Serve a checkpoint whose hidden_act is silu."
        )
    implied = {
        "n_embd": config.hidden_size,
        "n_inner": config.intermediate_size,
        "n_layer": config.num_hidden_layers,
        "layer_norm_epsilon": config.layer_norm_eps,
        "activation_function": "swiglu",
        "rotary_emb_scale_base": None,
        "rotary_emb_interleaved": False,
        **dict.fromkeys(["mlp_fc1_bias", "mlp_fc2_bias", "qkv_proj_bias"], False),
    }
    config.update({key: value for key, value in implied.items() if not hasattr(config, key)})


FAMILY = Family(
    "NomicBERT",
    architectures=("NomicBertModel",),
    layer=_layer,
    decoder="",
    summed_embeddings=SummedEmbeddings(positions=None),
    layers="encoder.layers",
    final_norm=None,
    amend_config={"nomic_bert": _add_published_keys},
    inexpressible_options=("moe_every_n_layers",),
)
