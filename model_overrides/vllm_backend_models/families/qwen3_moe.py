from vllm_backend_models.family import Family, Routing

QWEN3_MOE = Family(
    "Qwen3-MoE",
    architectures=("Qwen3MoeForCausalLM",),
    definition="qwen3_moe:Qwen3MoeForCausalLM",
    query_norm="self_attn.q_norm",
    key_norm="self_attn.k_norm",
    routing=lambda config, _: Routing(config.num_experts_per_tok, config.norm_topk_prob),
    inexpressible_options=("dual_chunk_attention_config", "shared_expert_intermediate_size"),
)
