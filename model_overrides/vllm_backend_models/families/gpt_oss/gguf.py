"""The `gpt-oss` architecture."""

from vllm_backend_models.gguf.architecture import Architecture, expert_counts, usual_config
from vllm_backend_models.gguf.settings import Config, ModelSettings
from vllm_backend_models.gguf.tensor_names import ATTENTION, EXPERTS, NEWER_NORMS

_OWN_NAMES = {"attn_sinks.weight": "self_attn.sinks", "ffn_gate_inp": "mlp.router"}


def _config(settings: ModelSettings) -> Config:
    config = usual_config(settings) | expert_counts(settings, "num_local_experts")
    if (rotary := config["rope_parameters"])["rope_type"] == "yarn":
        rotary.setdefault("truncate", False)  # Its first files were written before that setting.
    return config | {
        "intermediate_size": settings.size("expert_feed_forward_length"),
        "sliding_window": settings.size("attention.sliding_window"),
    }


ARCHITECTURES = {
    "gpt-oss": Architecture(
        {"gpt_oss": "GptOssForCausalLM"},
        NEWER_NORMS | ATTENTION | EXPERTS | _OWN_NAMES,
        _config,
        transposed_experts=True,
        overflows_float16=True,
    )
}
