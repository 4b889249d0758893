"""The `glm4` architecture."""

from vllm_backend_models.families.phi3.gguf import FUSED_MLP
from vllm_backend_models.gguf.architecture import Architecture, has_bias, usual_config
from vllm_backend_models.gguf.settings import Config, ModelSettings
from vllm_backend_models.gguf.tensor_names import ATTENTION, NORMS

_FOUR_NORMS = NORMS | {
    "post_attention_norm": "post_self_attn_layernorm",
    "post_ffw_norm": "post_mlp_layernorm",
}


def glm_config(settings: ModelSettings) -> Config:
    config = usual_config(settings)
    config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)  # The default is a half.
    return config | {"attention_bias": has_bias(settings, "attn_q")}


ARCHITECTURES = {
    "glm4": Architecture(
        {"glm4": "Glm4ForCausalLM"},
        _FOUR_NORMS | ATTENTION | FUSED_MLP,
        glm_config,
        overflows_float16=True,
    )
}
