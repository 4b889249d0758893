"""Fills a family's roles in one layer with vLLM's modules."""

from typing import Any

import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.distributed import get_tensor_model_parallel_world_size
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    MergedColumnParallelLinear,
    QKVParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.rotary_embedding import get_rope
from vllm.model_executor.model_loader.weight_utils import sharded_weight_loader
from vllm.model_executor.utils import set_weight_attrs

from vllm_backend_models.family import Family


def place(root: nn.Module, path: str, part: nn.Module | nn.Parameter) -> None:
    *parents, name = path.split(".")
    for parent in parents:
        if not hasattr(root, parent):
            root.add_module(parent, nn.Module())
        root = getattr(root, parent)
    setattr(root, name, part)


class LayerBuilder:
    def __init__(
        self, vllm_config: VllmConfig, family: Family, prefix: str, norm_class: type
    ) -> None:
        self.layer, self.prefix, self.vllm_config = nn.Module(), prefix, vllm_config
        self._config, self._family = vllm_config.model_config.hf_text_config, family
        self._norm_class, self._ranks = norm_class, get_tensor_model_parallel_world_size()

    def share(self, count: int, what: str) -> int:
        """This tensor-parallel rank's."""
        if count % self._ranks:
            raise ValueError(
                f"{self.prefix} has {count} {what}, which {self._ranks} ranks cannot share. "
                "Use --pipeline-parallel-size in place of --tensor-parallel-size."
            )
        return count // self._ranks

    def split_parameter(self, path: str, *shape: int) -> nn.Parameter:
        """`shape` is this rank's. The ranks' parts are stacked in the checkpoint."""
        parameter = nn.Parameter(torch.empty(shape), requires_grad=False)
        set_weight_attrs(parameter, {"weight_loader": sharded_weight_loader(0)})
        place(self.layer, path, parameter)
        return parameter

    def norms(self, width: int, *paths: str | None) -> None:
        for path in filter(None, paths):
            place(self.layer, path, self._norm_class(width, self._config.rms_norm_eps))

    def linear(self, kind: type, path: str, *sizes: Any, bias: bool) -> None:
        quant_config, prefix = self.vllm_config.quant_config, f"{self.prefix}.{path}"
        place(self.layer, path, kind(*sizes, bias=bias, quant_config=quant_config, prefix=prefix))

    def attention(
        self,
        heads: int,
        kv_heads: int,
        size: int,
        *,
        bias: bool = False,
        output_bias: bool = False,
        normed: bool = False,
        projects_kv: bool = True,
        rotary: nn.Module | None = None,
        **options: Any,
    ) -> None:
        """`options` are those of vLLM's `Attention`."""
        config, family, width = self._config, self._family, self._config.hidden_size
        copied = self._ranks % kv_heads == 0
        attention = Attention(
            self.share(heads, "query heads"),
            size,
            size**-0.5,
            num_kv_heads=1 if copied else self.share(kv_heads, "KV heads"),
            cache_config=self.vllm_config.cache_config,
            prefix=f"{self.prefix}.{family.attention}",
            **options,
        )
        place(self.layer, family.attention, attention)
        positions = self.vllm_config.model_config.max_model_len
        positions = max(positions, getattr(config, "max_position_embeddings", 0))
        rotary = rotary or get_rope(size, positions, rope_parameters=config.rope_parameters)
        place(self.layer, f"{family.attention.rpartition('.')[0]}.rotary_emb", rotary)
        if projects_kv or family.sharing_query is None:
            self.linear(QKVParallelLinear, family.qkv, width, size, heads, kv_heads, bias=bias)
        else:
            self.linear(ColumnParallelLinear, family.sharing_query, width, heads * size, bias=bias)
        self.linear(RowParallelLinear, family.output, heads * size, width, bias=output_bias)
        if normed:
            self.norms(size, family.query_norm, family.key_norm)

    def mlp(self, path: str, inner: int, bias: bool = False) -> None:
        family, width = self._family, self._config.hidden_size
        self.share(inner, "channels in an MLP")
        outputs = [inner, inner] if family.gated(self._config) else [inner]
        self.linear(MergedColumnParallelLinear, f"{path}.{family.up}", width, outputs, bias=bias)
        self.linear(RowParallelLinear, f"{path}.{family.down}", inner, width, bias=bias)

    def experts(
        self, count: int, inner: int, bias: bool = False, router_bias: bool = False
    ) -> None:
        # Never rounded or quantized: a small error here changes which experts run.
        router = ReplicatedLinear(
            self._config.hidden_size,
            count,
            bias=router_bias,
            params_dtype=torch.float32,
            prefix=f"{self.prefix}.{self._family.router}",
        )
        place(self.layer, self._family.router, router)
        for index in range(count):
            self.mlp(f"{self._family.experts}.{index}", inner, bias)
