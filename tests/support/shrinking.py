"""Makes a tiny random model of any config, which keeps every option that is no size."""

import copy
import warnings

import torch
import transformers
from transformers import AutoConfig

from support.checkpoints import VOCABULARY, random_values, randomize_buffers, save_tokenizer

LAYERS, MOST_PARAMETERS = 4, 60e6
_DEPTHS = "num_hidden_layers n_layer n_layers num_layers"
_TEXT = {
    "vocab_size vocab_size_per_layer_input unpadded_vocab_size": VOCABULARY + 61,
    "hidden_size n_embd d_model word_embed_proj_dim block_dim conv_dim lru_width": 128,
    "intermediate_size ffn_dim n_inner ffn_hidden_size intermediate_size_mlp block_ff_dim": 192,
    "dense_intermediate_size prefix_dense_intermediate_size mlp_intermediate_size": 192,
    _DEPTHS: LAYERS,
    "num_attention_heads n_head n_heads swa_num_attention_heads": 4,
    "num_key_value_heads num_global_key_value_heads swa_num_key_value_heads": 2,
    "head_dim v_head_dim hidden_size_per_layer_input swa_head_dim kv_channels": 32,
    "global_head_dim kv_lora_rank q_lora_rank": 64,
    "qk_nope_head_dim qk_rope_head_dim rotary_dim": 16,
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size": 64,
    "expert_intermediate_size moe_shared_expert_intermediate_size expert_ffn_hidden_size": 64,
    "num_experts num_local_experts n_routed_experts moe_num_experts": 8,
    "num_experts_per_tok num_experts_per_token top_k_experts moe_k moe_topk": 2,
    "n_group topk_group first_k_dense_replace num_dense_layers num_kv_shared_layers": 2,
    "sliding_window window_size attention_window_size attention_chunk_size": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim linear_value_head_dim mamba_d_head mamba_head_dim": 32,
    "mamba_n_heads mamba_num_heads n_mamba_heads": 8,
    "mamba_d_ssm": 256,
    "mamba_d_state state_size ssm_state_size mamba_chunk_size chunk_size": 16,
    "n_groups mamba_n_groups mamba_ngroups": 2,
}
_ENCODER = {
    "hidden_size embed_dim d_model intermediate_size encoder_ffn_dim": 64,
    "out_hidden_size text_hidden_size output_dim projection_dim": 128,
    "num_hidden_layers depth encoder_layers num_layers": 2,
    "num_attention_heads num_heads encoder_attention_heads num_key_value_heads": 2,
    "head_dim": 32,
}
_TOKENS = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}


def shrunk(config):
    """Takes and returns what a config.json holds. A size of None or 0 stays so."""
    config = copy.deepcopy(config)
    for key in ("quantization_config", "auto_map", "torch_dtype", "dtype"):
        config.pop(key, None)
    texts = [key for key in ("text_config", "llm_config", "language_config") if config.get(key)]
    for key, value in config.items():
        if key.endswith("_config") and isinstance(value, dict) and value:
            config[key] = shrunk(value) if key in texts else _resized(value, _ENCODER)
    if texts:
        return config | {key: own for key, own in _TOKENS.items() if key in config}
    small = _resized(config, _TEXT) | _TOKENS
    if config.get("num_key_value_heads", 0) == config.get("num_attention_heads"):
        small["num_key_value_heads"] = small["num_attention_heads"]
    if "kv_lora_rank" in small:
        for derived in ("qk_head_dim", "head_dim"):
            small.pop(derived, None)
    for rope in filter(None, map(small.get, ("rope_parameters", "rope_scaling"))):
        if "mrope_section" in rope:
            pairs = int(
                16 * rope.get("partial_rotary_factor", small.get("partial_rotary_factor", 1))
            )
            rope["mrope_section"] = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]
    return small


def _resized(config, table):
    sizes = {key: size for keys, size in table.items() for key in keys.split()}

    def resized(key, value):
        if isinstance(value, list):
            return [resized(key, each) for each in value]
        return min(value, sizes[key]) if type(value) is int else value

    small = {key: resized(key, value) if key in sizes else value for key, value in config.items()}
    depth = next((key for key in _DEPTHS.split() if config.get(key)), None)
    for key, value in small.items():
        if depth and isinstance(value, list) and len(value) == config[depth] > small[depth]:
            kinds = [each for index, each in enumerate(value) if each not in value[:index]]
            small[key] = (kinds * LAYERS)[: small[depth]]  # It keeps a layer of each kind.
    return small


def save_random(folder, architecture, config):
    """Returns the transformers model, which is the oracle."""
    kind = getattr(transformers, architecture)
    settings = AutoConfig.for_model(**copy.deepcopy(config))
    with torch.device("meta"), warnings.catch_warnings(action="ignore"):
        count = kind._from_config(copy.deepcopy(settings)).num_parameters()
    if count > MOST_PARAMETERS:
        raise ValueError(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    model = kind._from_config(settings, attn_implementation="eager", dtype=torch.float32).eval()
    for name, parameter in model.named_parameters():
        parameter.data = random_values(name, parameter.shape)
    randomize_buffers(model)
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return model
