"""The `granite` architecture."""

from vllm_backend_models.families.llama.gguf import (
    NAMES,
    llama_config,
    restore_adapter_order,
    restore_rotary_order,
)
from vllm_backend_models.gguf.architecture import Architecture, layer_count
from vllm_backend_models.gguf.settings import KV_HEADS, Config, ModelSettings

MAMBA_SIZES = {
    "mamba_d_conv": "ssm.conv_kernel",
    "mamba_d_state": "ssm.state_size",
    "mamba_n_groups": "ssm.group_count",
    "mamba_n_heads": "ssm.time_step_rank",
}
SHARED_SIZE, HAS_ROTARY = "expert_shared_feed_forward_length", "rope.scaling.finetuned"


def granite_config(settings: ModelSettings) -> Config:
    kv_heads = settings.shared_size(KV_HEADS, settings.by_layer(KV_HEADS, layer_count(settings)))
    config = llama_config(settings, kv_heads)
    return config | {
        "attention_multiplier": settings.scale("attention.scale", config["head_dim"] ** -0.5),
        "embedding_multiplier": settings.scale("embedding_scale"),
        "residual_multiplier": settings.scale("residual_scale"),
        "logits_scaling": settings.scale("logit_scale"),
    }


def attention_only(settings: ModelSettings) -> Config:
    """Reads a Granite with no Mamba2 layers. A Granite 4 of that kind keeps unused SSM sizes."""
    settings.ignore("ssm.inner_size", *MAMBA_SIZES.values())
    if not settings.take(HAS_ROTARY, bool, True):
        raise settings.refusal(HAS_ROTARY)
    return granite_config(settings)


def _dense(settings: ModelSettings) -> Config:
    config = attention_only(settings)
    return config | {"intermediate_size": settings.size(SHARED_SIZE, config["intermediate_size"])}


ARCHITECTURES = {
    "granite": Architecture(
        {"granite": "GraniteForCausalLM"},
        NAMES,
        _dense,
        restore_rotary_order,
        restore_adapter=restore_adapter_order,
    )
}
