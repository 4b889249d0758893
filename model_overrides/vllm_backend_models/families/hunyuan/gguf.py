"""The `hunyuan-dense` and `hunyuan-moe` architectures. Their rotary's base includes its alpha."""

from vllm_backend_models.gguf.architecture import Architecture, has_bias, usual_config
from vllm_backend_models.gguf.settings import Config, ModelSettings
from vllm_backend_models.gguf.tensor_names import ATTENTION, EXPERTS, MLP, NORMS, mlp_names

_HEAD_NORMS = {"attn_q_norm": "self_attn.query_layernorm", "attn_k_norm": "self_attn.key_layernorm"}
_NAMES = NORMS | ATTENTION | _HEAD_NORMS
_SPARSE = EXPERTS | mlp_names("mlp.shared_mlp", "_shexp") | {"ffn_gate_inp": "mlp.gate.wg"}


def _dense_config(settings: ModelSettings) -> Config:
    return usual_config(settings) | {"attention_bias": has_bias(settings, "attn_q")}


def _sparse_config(settings: ModelSettings) -> Config:
    config, experts = _dense_config(settings), settings.size("expert_count")
    # As in transformers, there is one shared expert, and all the experts have one size.
    inner = config["intermediate_size"]
    usual = {f"expert_{kind}feed_forward_length": inner for kind in ("", "shared_")}
    for key, size in (usual | {"expert_shared_count": 1}).items():
        if settings.size(key, size) != size:
            raise settings.refusal(key)
    chosen = settings.at_most(experts, "expert_used_count")
    return config | {"num_experts": experts, "moe_topk": chosen}


ARCHITECTURES = {
    "hunyuan-dense": Architecture(
        {"hunyuan_v1_dense": "HunYuanDenseV1ForCausalLM"}, _NAMES | MLP, _dense_config
    ),
    "hunyuan-moe": Architecture(
        {"hunyuan_v1_moe": "HunYuanMoEV1ForCausalLM"}, _NAMES | _SPARSE, _sparse_config
    ),
}
