"""The `gemma4` architecture. Its small models embed each token once more for every layer."""

from vllm_backend_errors import RefusalError
from vllm_backend_models.families.gemma2.gguf import FOUR_NORMS
from vllm_backend_models.gguf.architecture import (
    Architecture,
    base_config,
    layer_count,
    rotary_by_kind,
    window_config,
)
from vllm_backend_models.gguf.parameters import Parameters
from vllm_backend_models.gguf.rotary import frequency_factors, rotary_base
from vllm_backend_models.gguf.settings import FULL, KV_HEADS, SLIDING, Config, ModelSettings
from vllm_backend_models.gguf.tensor_names import (
    ATTENTION,
    EMBEDDING,
    HEAD_NORMS,
    MLP,
    OUTER,
    mlp_names,
)

_LAYER_TABLE = "model.embed_tokens_per_layer"
_OUTER = OUTER | {
    "per_layer_token_embd": _LAYER_TABLE,
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_EXPERT_NORMS = {
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
}
_NAMES = {
    **FOUR_NORMS,
    **ATTENTION,
    **HEAD_NORMS,
    **MLP,
    **_EXPERT_NORMS,
    **mlp_names("experts", "_exps"),
    "ffn_gate_up_exps": "experts.gate_up_proj",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
}
_KV_MODULES = "self_attn.k_proj", "self_attn.v_proj", "self_attn.k_norm"
_UNROTATED_FACTOR = 1e20  # The converter stops a frequency by dividing it by more than this.


def _config(settings: ModelSettings) -> Config:
    config = base_config(settings) | window_config(settings, period=6)
    layers, tensors = config["num_hidden_layers"], settings.model.tensors
    full = [index for index, kind in enumerate(config["layer_types"]) if kind == FULL]
    if layers - 1 not in full:  # Transformers would make it one.
        raise settings.refusal("attention.sliding_window_pattern")
    config |= _heads_config(settings, layers, full) | _mlp_config(settings, layers)
    if experts := settings.take("expert_count", int, 0):
        config |= {
            "enable_moe_block": True,
            "num_experts": experts,
            "top_k_experts": settings.at_most(experts, "expert_used_count"),
            "moe_intermediate_size": settings.size("expert_feed_forward_length"),
        }
    if table := tensors.get("per_layer_token_embd.weight"):
        config["vocab_size_per_layer_input"] = table.shape[0]
    return config | {
        **rotary_by_kind(settings, _proportional_rotary(settings), 10_000.0),
        "attention_k_eq_v": full[0] < _unshared_layer_count(settings)
        and not any(f"blk.{full[0]}.attn_{x}.weight" in tensors for x in ("v", "qkv")),
        "num_kv_shared_layers": layers - _unshared_layer_count(settings),
        "hidden_size_per_layer_input": settings.take("embedding_length_per_layer_input", int, 0),
        "final_logit_softcapping": settings.take("final_logit_softcapping", float, 0.0) or None,
    }


def _unshared_layer_count(settings: ModelSettings) -> int:
    """Counts the leading layers, which compute their own keys and values and share no others'."""
    layers, key = layer_count(settings), "attention.shared_kv_layers"
    if (sharing := settings.take(key, int, 0)) >= layers:
        raise settings.refusal(key)
    return layers - sharing


def _heads_config(settings: ModelSettings, layers: int, full: list[int]) -> Config:
    """Reads the head sizes. Full-attention layers have larger heads, and perhaps fewer KV heads."""
    sizes, counts = {}, settings.by_layer(KV_HEADS, layers)
    for kind, ending in (FULL, ""), (SLIDING, "_swa"):
        size = settings.size(f"attention.key_length{ending}")
        for key in f"rope.dimension_count{ending}", f"attention.value_length{ending}":
            if settings.size(key, size) != size:
                raise settings.refusal(key)
        own = (count for index, count in enumerate(counts) if (index in full) == (kind == FULL))
        sizes[kind] = {"head_dim": size, "num_key_value_heads": settings.shared_size(KV_HEADS, own)}
    return sizes[SLIDING] | {"per_layer_config": dict.fromkeys(map(str, full), sizes[FULL])}


def _mlp_config(settings: ModelSettings, layers: int) -> Config:
    """Reads the MLP's width. The shape check refuses any change but doubling in the last layers."""
    sizes = settings.by_layer("feed_forward_length", layers)
    return {"intermediate_size": sizes[0], "use_double_wide_mlp": sizes[-1] != sizes[0]}


def _proportional_rotary(settings: ModelSettings) -> Config:
    count = settings.size("attention.key_length") // 2
    factors = frequency_factors(settings.model, "rope_freqs.weight", count)
    rotated = factors.count(1)
    if any(factor < _UNROTATED_FACTOR for factor in factors[rotated:]):
        raise settings.refusal("rope.dimension_count")
    return {
        "rope_type": "proportional",
        "rope_theta": rotary_base(settings),
        "partial_rotary_factor": rotated / count,
    }


def _restore(parameters: Parameters, settings: ModelSettings) -> None:
    first, second = (parameters.get(f"{table}.weight") for table in (EMBEDDING, _LAYER_TABLE))
    if first and second and second.is_quantized and not first.is_quantized:
        raise RefusalError(
            f"{settings.model.path} keeps only the first of its two embeddings in floats. Serve "
            "another of the model's files, such as Q8_0."
        )
    # Published checkpoints have unused projections in the layers that share others' keys.
    own = _unshared_layer_count(settings)
    for name in parameters.matching(rf"({'|'.join(_KV_MODULES)})\.weight"):
        if int(name.split(".")[2]) >= own:
            del parameters[name]


ARCHITECTURES = {
    "gemma4": Architecture(
        {"gemma4_text": "Gemma4ForCausalLM"},
        _NAMES,
        _config,
        _restore,
        _OUTER,
        overflows_float16=True,
    )
}
