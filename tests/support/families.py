"""A small random checkpoint of each family, with the options that are hardest to get right."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from support.checkpoints import LLAMA3_ROTARY, YARN, save_tiny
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


def routers(count):
    return {"rms_norm": count, "linear": count}


ALTERNATING = {"layers": 6, "sliding_window": 20}  # which leaves an odd count on each of two stages
TIED = {"tie_word_embeddings": True}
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
    "MiniCPM": Tiny(MiniCpm.save, "plain"),
    "ChatGLM2/3": Tiny(ChatGlm.save, "plain"),
    "OpenELM": Tiny(OpenElm.save, "plain"),
    "Hunyuan": Tiny(partial(save_hunyuan, **EXPERTS | {"moe_topk": 2}), "plain", 6, routers(6)),
}
