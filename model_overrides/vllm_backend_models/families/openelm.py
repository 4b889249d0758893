"""OpenELM, whose layers grow wider with depth. Its keys and names are those that mlx-lm reads."""

from typing import Any, ClassVar

from vllm_backend_errors import RefusalError
from vllm_backend_models.building.configs import PlainConfig
from vllm_backend_models.building.layer import LayerBuilder
from vllm_backend_models.building.model import DefinedModel
from vllm_backend_models.spec import Attention, Family, Layer, Mlp


class OpenElmConfig(PlainConfig):
    model_type = "openelm"
    defaults: ClassVar = {
        "activation_fn_name": "swish",
        "ffn_dim_divisor": 256,
        "ffn_with_glu": True,
        "normalization_layer_name": "rms_norm",
        "normalize_qk_projections": False,
        "rms_norm_eps": 1e-6,
    }

    def __post_init__(self, **keys: Any) -> None:
        for theirs, usual in {
            "model_dim": "hidden_size",
            "num_transformer_layers": "num_hidden_layers",
            "max_context_length": "max_position_embeddings",
            "share_input_output_layers": "tie_word_embeddings",
            "rope_freq_constant": "rope_theta",
            "num_kv_heads": "kv_heads_by_layer",  # vLLM takes that name for one number
        }.items():
            if theirs in keys:
                keys[usual] = keys.pop(theirs)
        keys.setdefault("tie_word_embeddings", False)
        if "num_query_heads" in keys:
            keys["num_attention_heads"] = max(keys["num_query_heads"])
            keys["num_key_value_heads"] = max(keys["kv_heads_by_layer"])
        super().__post_init__(**keys)


def _layer(config: Any, _: int) -> Layer:
    norms = ("q_norm", "k_norm") if config.normalize_qk_projections else None
    return Layer(
        Attention("attn", output="out_proj", head_norms=norms),
        Mlp(config.activation_fn_name, "ffn", "proj_1", "proj_2", gated=config.ffn_with_glu),
        input_norm="attn_norm",
        post_norm="ffn_norm",
    )


FAMILY = Family(
    "OpenELM",
    architectures=("OpenELMForCausalLM",),
    layer=_layer,
    decoder="transformer",
    embedding="token_embeddings",
    definition=f"{__name__}:OpenElmForCausalLM",
    config_class=OpenElmConfig,
)


class OpenElmForCausalLM(DefinedModel):
    family = FAMILY
    packed_modules_mapping: ClassVar = {}  # its checkpoints have them fused

    def build_layer(self, builder: LayerBuilder, index: int) -> None:
        config = self.config
        by_layer = [getattr(config, key, None) for key in ("num_query_heads", "ffn_multipliers")]
        if config.normalization_layer_name != "rms_norm" or not all(
            isinstance(each, list) and len(each) == config.num_hidden_layers for each in by_layer
        ):
            raise RefusalError(
                "OpenELM's config.json must have rms_norm, and an entry for each layer in "
                "num_query_heads, num_kv_heads and ffn_multipliers, as the published ones do."
            )
        heads = config.num_query_heads[index], config.kv_heads_by_layer[index]
        builder.attention(*heads, config.head_dim)

        wanted, step = config.ffn_multipliers[index] * config.hidden_size, config.ffn_dim_divisor
        nearest = max(1, int(wanted / step + 0.5)) * step
        builder.feed_forward(nearest + step if nearest < 0.9 * wanted else nearest)
