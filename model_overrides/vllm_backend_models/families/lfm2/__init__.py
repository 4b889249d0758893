from typing import Any

from vllm_backend_models.mixers.convolution import ShortConv
from vllm_backend_models.spec import Attention, Family, Layer, Mlp


def _layer(config: Any, index: int) -> Layer:
    attention = Attention(output="out_proj", head_norms=("q_layernorm", "k_layernorm"))
    return Layer(
        attention if config.layer_types[index] == "full_attention" else ShortConv(),
        Mlp("silu", "feed_forward", "w13", "w2"),
        input_norm="operator_norm",
        post_norm="ffn_norm",
    )


FAMILY = Family(
    "LFM2", architectures=("Lfm2ForCausalLM",), layer=_layer, final_norm="embedding_norm"
)
