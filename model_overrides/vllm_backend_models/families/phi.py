from vllm_backend_models.family import Family

PHI = Family(
    "Phi",
    architectures=("PhiForCausalLM",),
    final_norm="final_layernorm",
    output="self_attn.dense",
    post_norm="input_layernorm",  # one norm, which each branch quantizes in its own way
    up="fc1",
    down="fc2",
    gated=lambda _: False,
    parallel_residual=lambda _: True,
)
