"""Qwen3-MoE. Here each expert is a pair of ordinary linears, so every int8 format fits it."""

from typing import Any

from vllm_backend_models.building.layer import LayerBuilder
from vllm_backend_models.building.model import DefinedModel, NamedTensors
from vllm_backend_models.spec import Attention, Experts, Family, Layer, Mlp


def _layer(config: Any, index: int) -> Layer:
    attention = Attention(head_norms=("q_norm", "k_norm"))
    sparse = index not in config.mlp_only_layers and (index + 1) % config.decoder_sparse_step == 0
    if not (sparse and config.num_experts):
        return Layer(attention, Mlp(config.hidden_act))
    routing = config.num_experts, config.num_experts_per_tok, config.norm_topk_prob
    return Layer(attention, Experts(config.hidden_act, *routing))


FAMILY = Family(
    "Qwen3-MoE",
    architectures=("Qwen3MoeForCausalLM",),
    layer=_layer,
    definition=f"{__name__}:Qwen3MoeForCausalLM",
    inexpressible_options=("dual_chunk_attention_config", "shared_expert_intermediate_size"),
)


class Qwen3MoeForCausalLM(DefinedModel):
    family = FAMILY

    def build_layer(self, builder: LayerBuilder, index: int) -> None:
        config = self.config
        heads, bias = config.num_attention_heads, config.attention_bias
        size = getattr(config, "head_dim", None) or config.hidden_size // heads
        builder.attention(heads, config.num_key_value_heads, size, bias=bias, output_bias=bias)
        sparse = isinstance(builder.spec.feed_forward, Experts)
        builder.feed_forward(config.moe_intermediate_size if sparse else config.intermediate_size)

    def split_linears(self, weights: NamedTensors) -> NamedTensors:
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
