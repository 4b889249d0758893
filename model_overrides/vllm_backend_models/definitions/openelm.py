"""OpenELM, whose layers grow wider with depth. Its keys and names are those that mlx-lm reads."""

from typing import ClassVar

from vllm_backend_models.definitions.base import DefinedModel
from vllm_backend_models.definitions.builder import LayerBuilder
from vllm_backend_models.families.openelm import OPENELM


class OpenElmForCausalLM(DefinedModel):
    family = OPENELM
    packed_modules_mapping: ClassVar = {}  # its checkpoints have them fused

    def build_layer(self, builder: LayerBuilder, index: int) -> None:
        config = self.config
        by_layer = [getattr(config, key, None) for key in ("num_query_heads", "ffn_multipliers")]
        if config.normalization_layer_name != "rms_norm" or not all(
            isinstance(each, list) and len(each) == config.num_hidden_layers for each in by_layer
        ):
            raise ValueError(
                "OpenELM's config.json must have rms_norm, and an entry for each layer in "
                "num_query_heads, num_kv_heads and ffn_multipliers, as the published ones do."
            )
        heads = config.num_query_heads[index], config.kv_heads_by_layer[index]
        builder.attention(*heads, config.head_dim, normed=config.normalize_qk_projections)

        wanted, step = config.ffn_multipliers[index] * config.hidden_size, config.ffn_dim_divisor
        nearest = max(1, int(wanted / step + 0.5)) * step
        builder.mlp(OPENELM.mlp, nearest + step if nearest < 0.9 * wanted else nearest)
