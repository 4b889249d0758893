"""Qwen3-MoE. Here each expert is a pair of ordinary linears, so every int8 format fits it."""

from vllm_backend_models.definitions.base import DefinedModel, NamedTensors
from vllm_backend_models.definitions.builder import LayerBuilder
from vllm_backend_models.families.qwen3_moe import QWEN3_MOE


class Qwen3MoeForCausalLM(DefinedModel):
    family = QWEN3_MOE

    def build_layer(self, builder: LayerBuilder, index: int) -> None:
        config = self.config
        heads, bias = config.num_attention_heads, config.attention_bias
        size = getattr(config, "head_dim", None) or config.hidden_size // heads
        builder.attention(
            heads, config.num_key_value_heads, size, bias=bias, output_bias=bias, normed=True
        )
        sparse = (
            index not in config.mlp_only_layers and (index + 1) % config.decoder_sparse_step == 0
        )
        if sparse and config.num_experts:
            builder.experts(config.num_experts, config.moe_intermediate_size)
        else:
            builder.mlp(QWEN3_MOE.mlp, config.intermediate_size)

    def linears_apart(self, weights: NamedTensors) -> NamedTensors:
        """Transformers may save a layer's experts stacked."""
        for name, tensor in weights:
            experts, _, linear = name.rpartition(".")
            if not experts.endswith(".experts"):
                yield name, tensor
                continue
            parts = self.packed_modules_mapping.get(linear, [linear])
            for index, weight in enumerate(tensor):
                for part, rows in zip(parts, weight.chunk(len(parts)), strict=True):
                    yield f"{experts}.{index}.{part}.weight", rows.clone()
