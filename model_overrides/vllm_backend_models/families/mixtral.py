from vllm_backend_models.spec import Attention, Family, Layer, Mixture

FAMILY = Family(
    "Mixtral",
    architectures=("MixtralForCausalLM",),
    layer=lambda *_: Layer(
        Attention(), Mixture("block_sparse_moe.experts", "block_sparse_moe.gate")
    ),
)
