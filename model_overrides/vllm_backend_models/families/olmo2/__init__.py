from typing import Any

from vllm_backend_models.spec import Attention, Family, Layer, Mlp


def _layer(config: Any, index: int) -> Layer:
    """Describes a layer that norms its branches' outputs. OLMo 3 has two kinds of rotary."""
    kind = config.layer_types[index] if config.model_type == "olmo3" else None
    return Layer(
        Attention(projection_norms=("q_norm", "k_norm"), rotary_kind=kind),
        Mlp(config.hidden_act),
        input_norm=None,
        post_norm=None,
        mixer_output_norm="post_attention_layernorm",
        feed_forward_output_norm="post_feedforward_layernorm",
    )


FAMILY = Family("OLMo 2", architectures=("Olmo2ForCausalLM",), layer=_layer)
