from vllm_backend_models.spec import Attention, Experts, Family, Layer

FAMILY = Family(
    "Mixtral",
    architectures=("MixtralForCausalLM",),
    layer=lambda *_: Layer(
        Attention(), Experts("block_sparse_moe.experts", "block_sparse_moe.gate")
    ),
)
