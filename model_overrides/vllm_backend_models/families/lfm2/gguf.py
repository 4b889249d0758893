"""The `lfm2` architecture, most of whose layers have a short convolution."""

from vllm_backend_models.gguf.architecture import Architecture, layer_count, usual_config
from vllm_backend_models.gguf.recurrent import restore_convolutions
from vllm_backend_models.gguf.settings import FULL, KV_HEADS, Config, ModelSettings
from vllm_backend_models.gguf.tensor_names import ATTENTION, TABLES, mlp_names

_NAMES = {
    "attn_norm": "operator_norm",
    "ffn_norm": "ffn_norm",
    **ATTENTION,
    **{f"attn_{x}_norm": f"self_attn.{x}_layernorm" for x in "qk"},
    **mlp_names("feed_forward", parts=("w1", "w3", "w2")),
    **{f"shortconv.{x}": f"conv.{x}" for x in ("conv", "in_proj", "out_proj")},
    "attn_output": "self_attn.out_proj",
}


def _config(settings: ModelSettings) -> Config:
    kv_heads = settings.by_layer(KV_HEADS, layer_count(settings))
    config = usual_config(settings, settings.shared_size(KV_HEADS, kv_heads))
    config["norm_eps"] = config.pop("rms_norm_eps")
    return config | {
        "layer_types": [FULL if count else "conv" for count in kv_heads],
        "conv_L_cache": settings.size("shortconv.l_cache"),
        "block_auto_adjust_ff_dim": False,
        **dict.fromkeys(["block_dim", "conv_dim"], config["hidden_size"]),
    }


ARCHITECTURES = {
    "lfm2": Architecture(
        {"lfm2": "Lfm2ForCausalLM"},
        _NAMES,
        _config,
        lambda parameters, _: restore_convolutions(parameters, "conv"),
        TABLES | {"token_embd_norm": "model.embedding_norm"},
    )
}
