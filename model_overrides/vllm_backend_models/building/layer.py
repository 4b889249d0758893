"""Fills the roles of one layer's spec with vLLM's modules."""

from dataclasses import replace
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
from vllm.model_executor.models.utils import maybe_prefix
from vllm.model_executor.utils import set_weight_attrs

from vllm_backend_errors import RefusalError
from vllm_backend_models.blocks.experts import ExpertList
from vllm_backend_models.blocks.mlp import Mlp
from vllm_backend_models.spec import Layer


def place(root: nn.Module, path: str, part: nn.Module | nn.Parameter) -> None:
    """Sets a module or parameter at a dotted path, creating any missing parents."""
    *parents, name = path.split(".")
    for parent in parents:
        if not hasattr(root, parent):
            root.add_module(parent, nn.Module())
        root = getattr(root, parent)
    setattr(root, name, part)


class LayerBuilder:
    """Builds the layer at `path` in the model, whose own name is `root`."""

    def __init__(
        self, vllm_config: VllmConfig, spec: Layer, root: str, path: str, norm_class: type
    ) -> None:
        self.layer, self.spec = nn.Module(), spec
        self.path, self.prefix = path, maybe_prefix(root, path)
        self.vllm_config, self.config = vllm_config, vllm_config.model_config.hf_text_config
        self._norm_class, self._ranks = norm_class, get_tensor_model_parallel_world_size()
        self.norms(self.config.hidden_size, *filter(None, (spec.input_norm, spec.post_norm)))

    def share(self, count: int, what: str) -> int:
        """Returns how many of `count` things this tensor-parallel rank holds."""
        if count % self._ranks:
            raise RefusalError(
                f"{self.prefix} has {count} {what}, which {self._ranks} ranks cannot share. "
                "Use --pipeline-parallel-size in place of --tensor-parallel-size."
            )
        return count // self._ranks

    def split_parameter(self, path: str, *shape: int) -> nn.Parameter:
        """Adds a parameter that is sharded along its first dimension. `shape` is this rank's."""
        parameter = nn.Parameter(torch.empty(shape), requires_grad=False)
        set_weight_attrs(parameter, {"weight_loader": sharded_weight_loader(0)})
        place(self.layer, path, parameter)
        return parameter

    def norms(self, width: int, *paths: str) -> None:
        eps = getattr(self.config, "rms_norm_eps", None) or self.config.layer_norm_eps
        for path in paths:
            place(self.layer, path, self._norm_class(width, eps))

    def linear(self, kind: type, path: str, *sizes: Any, bias: bool = False) -> None:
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
        projects_kv: bool = True,
        rotary: nn.Module | None = None,
        **options: Any,
    ) -> None:
        """Adds the layer's attention. `options` are those of vLLM's `Attention`."""
        spec: Any = self.spec.mixer
        config, path, width = self.config, spec.path, self.config.hidden_size
        copied = self._ranks % kv_heads == 0
        attention = Attention(
            self.share(heads, "query heads"),
            size,
            size**-0.5,
            num_kv_heads=1 if copied else self.share(kv_heads, "KV heads"),
            cache_config=self.vllm_config.cache_config,
            prefix=f"{self.prefix}.{path}.{spec.layer}",
            **options,
        )
        place(self.layer, f"{path}.{spec.layer}", attention)
        positions = self.vllm_config.model_config.max_model_len
        positions = max(positions, getattr(config, "max_position_embeddings", 0))
        rotary = rotary or get_rope(size, positions, rope_parameters=config.rope_parameters)
        place(self.layer, f"{path}.{spec.rotary}", rotary)
        qkv = f"{path}.{spec.qkv}"
        if projects_kv:
            self.linear(QKVParallelLinear, qkv, width, size, heads, kv_heads, bias=bias)
        else:
            self.linear(ColumnParallelLinear, qkv, width, heads * size, bias=bias)
        self.linear(
            RowParallelLinear, f"{path}.{spec.output}", heads * size, width, bias=output_bias
        )
        self.norms(size, *(f"{path}.{name}" for name in spec.head_norms or ()))

    def feed_forward(self, inner: int, bias: bool = False) -> None:
        """Adds the layer's dense MLP, with `inner` channels."""
        spec: Any = self.spec.feed_forward
        self.mlp(spec, inner, bias)

    def experts(self, experts: ExpertList, inner: int, bias: bool, router_bias: bool) -> None:
        """Adds the layer's router, and fills `experts` with MLPs of `inner` channels."""
        spec: Any = self.spec.feed_forward
        sizes = self.config.hidden_size, len(experts.specs)
        prefix = f"{self.prefix}.{spec.router}"
        # It is never rounded or quantized, since a small error changes which experts run.
        router = ReplicatedLinear(*sizes, router_bias, params_dtype=torch.float32, prefix=prefix)
        place(self.layer, spec.router, router)
        place(self.layer, spec.path, experts)
        for each in experts.specs:
            self.mlp(replace(each, path=f"{spec.path}.{each.path}"), inner, bias)

    def mlp(self, spec: Mlp, inner: int, bias: bool = False) -> None:
        self.share(inner, "channels in an MLP")
        width, outputs = self.config.hidden_size, [inner] * (1 + spec.gated)
        up, down = (maybe_prefix(spec.path, name) for name in (spec.up, spec.down))
        self.linear(MergedColumnParallelLinear, up, width, outputs, bias=bias)
        self.linear(RowParallelLinear, down, inner, width, bias=bias)
