from typing import Any

from vllm_backend_models.spec import Attention, Family, Layer, Mlp, Residual


def _mark_second_generation(config: Any) -> None:
    """Flags ChatGLM2-32k, whose `rope_ratio` divides positions. Later ones scale the base."""
    if (ratio := getattr(config, "rope_ratio", 1)) != 1:
        config.chatglm2_rope_ratio = ratio == 16 or "chatglm2-6b" in config.name_or_path.lower()


FAMILY = Family(
    "ChatGLM2/3",
    architectures=("ChatGLMModel", "ChatGLMForConditionalGeneration"),
    layer=lambda config, _: Layer(
        Attention("self_attention", qkv="query_key_value", output="dense"),
        Mlp("silu", up="dense_h_to_4h", down="dense_4h_to_h"),
        residual=Residual(after_norm=config.apply_residual_connection_post_layernorm),
    ),
    decoder="transformer",
    embedding="embedding",
    layers="encoder.layers",
    final_norm="encoder.final_layernorm",
    amend_config={"chatglm": _mark_second_generation},
    refused_options=("pre_seq_len", "quantization_bit", "chatglm2_rope_ratio"),
)
