"""Hunyuan, dense or with experts, with one KV cache for each sharing group on each stage."""

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import divide, get_pp_group, get_tensor_model_parallel_world_size
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    MergedColumnParallelLinear,
    QKVParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.rotary_embedding import get_rope
from vllm.model_executor.models.utils import AutoWeightsLoader, WeightsMapper

from vllm_backend_models.definitions.base import DefinedModel, holding
from vllm_backend_models.families.hunyuan import is_v1, of_layer
from vllm_backend_models.kv_sharing import checked_projections, share_factor, stage_layers


class HunyuanForCausalLM(DefinedModel):
    packed_modules_mapping: ClassVar = {
        "qkv_proj": ["q_proj", "k_proj", "v_proj"],
        "gate_up_proj": ["gate_proj", "up_proj"],
    }

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        config, stages = vllm_config.model_config.hf_config, get_pp_group()
        factor = share_factor(config)
        here = stage_layers(
            config.num_hidden_layers, factor, stages.rank_in_group, stages.world_size
        )

        def layer(index: int, layers_prefix: str) -> nn.Module:
            name = f"{layers_prefix}.{index}"
            # A group that an earlier stage began gets a cache of its own here.
            writer = max(index - index % factor, here.start)
            cache = None if writer == index else f"{layers_prefix}.{writer}.self_attn.attn"
            return holding(
                input_layernorm=RMSNorm(config.hidden_size, config.rms_norm_eps),
                self_attn=_attention(vllm_config, f"{name}.self_attn", index % factor == 0, cache),
                post_attention_layernorm=RMSNorm(config.hidden_size, config.rms_norm_eps),
                mlp=_mlp_or_experts(vllm_config, f"{name}.mlp", index),
            )

        super().__init__(vllm_config, prefix, here, layer)
        self._loaded = False

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        # After the first load, vLLM may load single tensors again.
        checked = checked_projections(weights, self.config, whole=not self._loaded)
        self._loaded = True
        mapper = WeightsMapper(orig_to_new_stacked=dict(self._fused_names()))
        return AutoWeightsLoader(self).load_weights(checked, mapper=mapper)

    def _fused_names(self) -> Iterator[tuple[str, tuple[str, str | int]]]:
        yield ".gate_proj.", (".gate_up_proj.", 0)
        yield ".up_proj.", (".gate_up_proj.", 1)
        for index in range(0, self.config.num_hidden_layers, share_factor(self.config)):
            attention = f"layers.{index}.self_attn"
            for part in "qkv":
                yield f"{attention}.{part}_proj.", (f"{attention}.qkv_proj.", part)


def _attention(
    vllm_config: VllmConfig, prefix: str, projects_kv: bool, cache_of: str | None
) -> nn.Module:
    config, ranks = vllm_config.model_config.hf_config, get_tensor_model_parallel_world_size()
    width, heads = config.hidden_size, config.num_attention_heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    size = getattr(config, "head_dim", None) or getattr(
        config, "attention_head_dim", width // heads
    )
    linear = {
        "bias": getattr(config, "attention_bias", False),
        "quant_config": vllm_config.quant_config,
    }
    positions = max(config.max_position_embeddings, vllm_config.model_config.max_model_len)

    parts = {
        "o_proj": RowParallelLinear(heads * size, width, prefix=f"{prefix}.o_proj", **linear),
        "rotary_emb": get_rope(size, positions, rope_parameters=config.rope_parameters),
        "attn": Attention(
            divide(heads, ranks),
            size,
            size**-0.5,
            num_kv_heads=max(1, kv_heads // ranks),
            cache_config=vllm_config.cache_config,
            kv_sharing_target_layer_name=cache_of,
            prefix=f"{prefix}.attn",
        ),
    }
    if projects_kv:
        name = f"{prefix}.qkv_proj"
        parts["qkv_proj"] = QKVParallelLinear(width, size, heads, kv_heads, prefix=name, **linear)
    else:
        name = f"{prefix}.q_proj"
        parts["q_proj"] = ColumnParallelLinear(width, heads * size, prefix=name, **linear)
    if getattr(config, "use_qk_norm", is_v1(config)):
        parts["query_layernorm"] = RMSNorm(size, config.rms_norm_eps)
        parts["key_layernorm"] = RMSNorm(size, config.rms_norm_eps)
    return holding(**parts)


def _mlp_or_experts(vllm_config: VllmConfig, prefix: str, layer: int) -> nn.Module:
    config: Any = vllm_config.model_config.hf_config
    width, dense = config.hidden_size, config.intermediate_size
    linear = {"bias": getattr(config, "mlp_bias", False), "quant_config": vllm_config.quant_config}

    def mlp(name: str, inner: int) -> nn.Module:
        return holding(
            gate_up_proj=MergedColumnParallelLinear(
                width, [inner, inner], prefix=f"{name}.gate_up_proj", **linear
            ),
            down_proj=RowParallelLinear(inner, width, prefix=f"{name}.down_proj", **linear),
        )

    count = of_layer(config, "num_experts", layer, 1)
    if count <= 1 or layer < getattr(config, "moe_layer_num_skipped", 0):
        return mlp(prefix, dense)
    inner = of_layer(config, "moe_intermediate_size", layer, dense)
    # Never rounded or quantized: a small error here changes which experts run.
    router = ReplicatedLinear(
        width, count, bias=False, params_dtype=torch.float32, prefix=f"{prefix}.gate.wg"
    )
    parts = {
        "gate": holding(wg=router),
        "experts": nn.ModuleList(mlp(f"{prefix}.experts.{i}", inner) for i in range(count)),
    }
    if getattr(config, "use_mixed_mlp_moe", is_v1(config)):
        shared = dense * of_layer(config, "num_shared_expert", layer, 1)
        parts["shared_mlp"] = mlp(f"{prefix}.shared_mlp", shared)
    return holding(**parts)
