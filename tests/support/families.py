"""A small random checkpoint of each family, with the options that are hardest to get right."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from support.checkpoints import LLAMA3_ROTARY, VOCABULARY, YARN, save_tiny
from support.hunyuan import EXPERTS, save_hunyuan
from support.plain import ChatGlm, MiniCpm, OpenElm


@dataclass
class Tiny:
    save: Callable
    """Writes it into a folder, and returns the oracle."""
    oracle: str = "transformers"
    layers: int = 3
    unfused: dict = field(default_factory=dict)
    """How often an int8 step calls each op that hands on floats, beyond what Llama's does."""


def of_transformers(model_type, layers=3, unfused=None, **options):
    save = partial(save_tiny, model_type=model_type, num_hidden_layers=layers, **options)
    return Tiny(save, layers=layers, unfused=unfused or {})


def with_outliers(tiny):
    """Gives it large channels, as real models have. No scheme rounds even noise better."""

    def save(folder, **options):
        oracle = tiny.save(folder, **options)
        for name, parameter in oracle.named_parameters():
            if name.endswith("layernorm.weight"):
                parameter.data[::32] *= 4
        oracle.save_pretrained(folder)
        return oracle

    return replace(tiny, save=save)


def routers(count):
    return {"rms_norm": count, "linear": count}


ALTERNATING = {"layers": 6, "sliding_window": 20}  # which leaves an odd count on each of two stages
TIED = {"tie_word_embeddings": True}
GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.1,
    "logits_scaling": 2.0,
}
GEMMA4 = {
    "head_dim": 32,
    "global_head_dim": 64,
    "final_logit_softcapping": 4.0,
    "layer_types": ["sliding_attention", "full_attention"] * 3,
}
LOCAL_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
GROUPED_EXPERTS = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 3,
    "topk_group": 2,
    "n_shared_experts": 2,
    "moe_intermediate_size": 64,
    "routed_scaling_factor": 1.5,
    "first_k_dense_replace": 1,
}
QWEN_EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}
LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7},
}
DELTA_NET = {
    "layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 32,
}
FAMILIES = {
    "Llama": of_transformers(
        "llama", rope_parameters=LLAMA3_ROTARY, attention_bias=True, mlp_bias=True, **TIED
    ),
    "Mistral": of_transformers("mistral", sliding_window=20, head_dim=80),
    "Qwen2": of_transformers(
        "qwen2",
        use_sliding_window=True,
        layer_types=["sliding_attention", "full_attention"] * 3,
        **ALTERNATING,
    ),
    "Qwen3": of_transformers("qwen3", rope_parameters=YARN, head_dim=16, **TIED),
    "Qwen3-MoE": of_transformers(
        "qwen3_moe",
        num_experts=6,
        num_experts_per_tok=2,
        moe_intermediate_size=64,
        mlp_only_layers=[1],
        norm_topk_prob=True,
        unfused=routers(2),
    ),
    "GPT-OSS": of_transformers(
        "gpt_oss",
        head_dim=32,
        num_local_experts=5,
        num_experts_per_tok=3,
        rope_parameters=YARN | {"truncate": False},
        unfused=routers(6),
        **ALTERNATING,
    ),
    "GPT-NeoX": of_transformers("gpt_neox", num_key_value_heads=4, rotary_pct=0.25),
    "Phi": of_transformers("phi", partial_rotary_factor=0.5),
    "Phi-3": of_transformers("phi3", sliding_window=33),
    "Gemma": of_transformers("gemma", head_dim=256, num_key_value_heads=1),
    "Gemma2": of_transformers(
        "gemma2",
        head_dim=112,
        query_pre_attn_scalar=50,
        attn_logit_softcapping=1.0,
        final_logit_softcapping=4.0,
        unfused={"rms_norm": 12, "linear": 1},  # its head is the embedding's table
        **ALTERNATING,
    ),
    "ERNIE 4.5": of_transformers("ernie4_5", head_dim=32, use_bias=True),
    "RecurrentGemma": of_transformers(
        "recurrent_gemma", layers=7, lru_width=192, attention_window_size=20, num_key_value_heads=1
    ),
    "Ministral 3": of_transformers(
        "ministral3",
        head_dim=32,
        rope_parameters=YARN | {"llama_4_scaling_beta": 0.5, "mscale": 1.0, "mscale_all_dim": 1.0},
    ),
    "Gemma3": of_transformers(
        "gemma3_text",
        head_dim=48,
        query_pre_attn_scalar=50,
        rope_parameters={
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            "full_attention": {"rope_type": "linear", "rope_theta": 1e4, "factor": 8.0},
        },
        unfused={"rms_norm": 12},
        **ALTERNATING,
    ),
    "Gemma4": of_transformers(
        "gemma4_text",
        **GEMMA4,
        num_kv_shared_layers=2,
        use_double_wide_mlp=True,
        hidden_size_per_layer_input=32,
        vocab_size_per_layer_input=VOCABULARY,
        unfused={"rms_norm": 18},
        **ALTERNATING,
    ),
    "Granite": of_transformers("granite", **GRANITE, **TIED),
    "GraniteMoE": of_transformers("granitemoe", **GRANITE, **LOCAL_EXPERTS, unfused=routers(3)),
    "Granite 4": of_transformers(
        "granitemoehybrid",
        layers=4,
        layer_types=["mamba", "attention"] * 2,
        shared_intermediate_size=64,
        mamba_n_heads=8,
        mamba_d_head=32,
        mamba_d_state=24,
        mamba_n_groups=1,
        mamba_chunk_size=16,
        position_embedding_type="nope",
        unfused=routers(4) | {"activation": 2},
        **GRANITE,
        **LOCAL_EXPERTS,
    ),
    "SmolLM3": of_transformers("smollm3", no_rope_layer_interval=2, **TIED),
    "OLMo 2": with_outliers(of_transformers("olmo2", unfused={"rms_norm": 12})),
    "OLMo 3": with_outliers(
        of_transformers(
            "olmo3",
            rope_parameters={
                "sliding_attention": {"rope_type": "default", "rope_theta": 10_000.0},
                "full_attention": YARN,
            },
            unfused={"rms_norm": 24},
            **ALTERNATING,
        )
    ),
    "GLM-4": of_transformers("glm4", head_dim=32, unfused={"rms_norm": 6}),
    "GLM-4-MoE": of_transformers(
        "glm4_moe", use_qk_norm=True, **GROUPED_EXPERTS, unfused=routers(2)
    ),
    "Mixtral": of_transformers("mixtral", **LOCAL_EXPERTS, unfused=routers(3)),
    "DeepSeek-V2/V3": of_transformers(
        "deepseek_v3",
        **LATENT,
        **GROUPED_EXPERTS,
        q_lora_rank=64,
        unfused={"rms_norm": 2 + 3, "linear": 2},
    ),
    "LFM2": of_transformers("lfm2", layers=4, full_attn_idxs=[1, 3], conv_bias=True),
    "Qwen3-Next": of_transformers(
        "qwen3_next",
        **DELTA_NET,
        **QWEN_EXPERTS,
        mlp_only_layers=[1],
        unfused={"rms_norm": 2 + 3, "linear": 2 + 2 * 3 + 1, "activation": 2},
    ),
    "Qwen3.5": of_transformers(
        "qwen3_5_text", **DELTA_NET, **TIED, unfused=routers(2) | {"activation": 2}
    ),
    "MiniCPM": Tiny(MiniCpm.save, "plain"),
    "ChatGLM2/3": Tiny(ChatGlm.save, "plain"),
    "OpenELM": Tiny(OpenElm.save, "plain"),
    "Hunyuan": Tiny(partial(save_hunyuan, **EXPERTS | {"moe_topk": 2}), "plain", 6, routers(6)),
}
