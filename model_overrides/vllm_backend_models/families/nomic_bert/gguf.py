"""The `nomic-bert` architecture."""

from vllm_backend_models.gguf.architecture import Architecture
from vllm_backend_models.gguf.encoders import (
    EMBEDDINGS,
    encoder_config,
    restore_matrices,
    type_count,
)
from vllm_backend_models.gguf.rotary import rope_parameters
from vllm_backend_models.gguf.settings import Config, ModelSettings

_NAMES = {
    "attn_qkv": "attn.Wqkv",
    "attn_output": "attn.out_proj",
    "attn_output_norm": "norm1",
    "ffn_up": "mlp.fc11",
    "ffn_gate": "mlp.fc12",
    "ffn_down": "mlp.fc2",
    "layer_output_norm": "norm2",
}
_SAVED_AS = {f"self_attn.{x}_proj": "attn.Wqkv" for x in "qkv"} | {
    "layers.": "encoder.layers.",
    "embeddings.LayerNorm": "emb_ln",
    "self_attn.o_proj": "attn.out_proj",
    "post_attention_layernorm": "norm1",
    "mlp.up_proj": "mlp.fc11",
    "mlp.gate_proj": "mlp.fc12",
    "mlp.down_proj": "mlp.fc2",
    "post_mlp_layernorm": "norm2",
}


def _config(settings: ModelSettings) -> Config:
    config = encoder_config(settings)
    head_size = config["hidden_size"] // config["num_attention_heads"]
    return config | {
        "type_vocab_size": type_count(settings.model),
        "rope_parameters": rope_parameters(settings, head_size),
    }


ARCHITECTURES = {
    "nomic-bert": Architecture(
        {"nomic_bert": "NomicBertModel"},
        _NAMES,
        _config,
        restore_matrices,
        EMBEDDINGS | {"token_embd_norm": "emb_ln"},
        _SAVED_AS,
        layers="encoder.layers",
        is_encoder=True,
    )
}
