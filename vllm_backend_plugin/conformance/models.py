"""The tiny models, which transformers builds with random weights."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, PreTrainedTokenizerFast

VOCABULARY = 256
_SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
_SIZES |= {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 64}
"""Every expert is used, since a rounding could otherwise tip a token to another."""
_LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 64, "q_lora_rank": 64, "v_head_dim": 32}
_LATENT |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "first_k_dense_replace": 2}
_HYBRID: dict[str, Any] = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32}
_HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_HYBRID |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 20}


@dataclass(frozen=True)
class Kind:
    model_type: str
    options: dict[str, Any] = field(default_factory=dict)
    bits: int | None = None
    """It is served in floats without these."""
    speculates: bool = False

    @property
    def embeds(self) -> bool:
        return self.model_type == "bert"

    def save(self, folder: Path) -> Any:
        """Writes the float checkpoint, and returns transformers' model."""
        config = AutoConfig.for_model(self.model_type, **_SIZES | self.options)
        builder: Any = AutoModel if self.embeds else AutoModelForCausalLM
        model = builder.from_config(config, attn_implementation="eager").eval()
        generator = torch.Generator().manual_seed(0)
        for name, parameter in model.requires_grad_(False).named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            # Transformers' own weights are so small that a wrong formula would hardly show.
            vector = 0.3 * noise + name.endswith("weight")
            parameter.copy_(noise / noise.shape[-1] ** 0.5 if noise.ndim > 1 else vector)
        model.save_pretrained(folder)
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        tokenizer = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
        return model


KINDS = {
    "dense": Kind("llama"),
    "dense in int8": Kind("llama", bits=8),
    "dense in 4 bits": Kind("llama", bits=4),
    "speculation": Kind("llama", speculates=True),
    "windows": Kind("gemma3_text", _WINDOWS | {"head_dim": 32}),
    "experts": Kind("qwen3_moe", _EXPERTS),
    "experts in int8": Kind("qwen3_moe", _EXPERTS, bits=8),
    "latent attention": Kind("deepseek_v3", _LATENT),
    "hybrid": Kind("qwen3_5_text", _HYBRID),
    "encoder": Kind("bert"),
}
