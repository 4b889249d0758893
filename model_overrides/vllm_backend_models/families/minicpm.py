from typing import Any, ClassVar

from vllm_backend_models.building.configs import PlainConfig
from vllm_backend_models.spec import Attention, Family, Layer, Mlp, Residual


class MiniCpmConfig(PlainConfig):
    model_type = "minicpm"
    implied_by = ("MiniCPMForCausalLM",)
    defaults: ClassVar = {
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 2048,
        "tie_word_embeddings": True,
        "scale_emb": 1,
        "scale_depth": 1,
        "dim_model_base": 1,
    }


def _layer(config: Any, _: int) -> Layer:
    residual = Residual(branch_scale=config.scale_depth / config.num_hidden_layers**0.5)
    return Layer(Attention(), Mlp(config.hidden_act), residual=residual)


FAMILY = Family(
    "MiniCPM",
    architectures=("MiniCPMForCausalLM",),
    layer=_layer,
    embedding_scale=lambda config: config.scale_emb,
    state_divisor=lambda config: config.hidden_size / config.dim_model_base,
    config_class=MiniCpmConfig,
    refused_options=("attention_bias", "sparse_config", "num_experts"),
)
