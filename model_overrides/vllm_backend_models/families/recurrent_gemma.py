import torch

from vllm_backend_models.family import Family

RECURRENT_GEMMA = Family(
    "RecurrentGemma",
    architectures=("RecurrentGemmaForCausalLM",),
    definition="recurrent_gemma:RecurrentGemmaForCausalLM",
    final_norm="final_norm",
    input_norm="temporal_pre_norm",
    qkv="temporal_block.qkv_proj",
    attention="temporal_block.attn",
    output="temporal_block.o_proj",
    recurrent_block="temporal_block",
    post_norm="channel_pre_norm",
    mlp="mlp_block",
    activation=lambda config: config.hidden_activation,
    # It was trained with this rounding, whatever the dtype.
    embedding_scale=lambda config: torch.tensor(config.hidden_size**0.5).bfloat16().item(),
)
