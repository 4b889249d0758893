from vllm_backend_models.spec import Attention, Family, Layer, Mlp

FAMILY = Family(
    "Qwen3",
    architectures=("Qwen3ForCausalLM", "Qwen3ForSequenceClassification"),
    layer=lambda cfg, _: Layer(Attention(head_norms=("q_norm", "k_norm")), Mlp(cfg.hidden_act)),
    vllm_ignores_layer_types=True,
)
