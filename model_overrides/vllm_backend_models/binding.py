"""Turns a loaded model's modules into blocks, checking each role as it goes."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from torch import nn
from vllm.model_executor.models.utils import PPMissingLayer

from vllm_backend_models.blocks.attention import SelfAttention, attention_layer
from vllm_backend_models.blocks.embedding import embedding
from vllm_backend_models.blocks.experts import Mixture, mixture
from vllm_backend_models.blocks.linear import column_linear, replicated_linear, row_linear
from vllm_backend_models.blocks.mlp import GatedMlp, activation_name
from vllm_backend_models.blocks.norm import norm
from vllm_backend_models.blocks.rotary import Rotary, rotary_from_transformers, rotary_from_vllm
from vllm_backend_models.family import Family, NotExpressibleError
from vllm_backend_models.fused import FusedDecoder, FusedLayer, KvSharingDecoder


def bind(
    decoder: nn.Module, family: Family, config: Any, positions: int, mlp_chunk_tokens: int
) -> FusedDecoder:
    for option in family.inexpressible_options:
        if getattr(config, option, None):
            raise NotExpressibleError(f"its config sets {option}")
    binder = _Binder(family, config, _rotary_finder(decoder, family, positions), mlp_chunk_tokens)

    modules = list(_child(decoder, family.layers).children())
    held = [i for i, module in enumerate(modules) if not isinstance(module, PPMissingLayer)]
    here = range(held[0], held[-1] + 1)
    layers = [binder.layer(module, i) if i in here else None for i, module in enumerate(modules)]
    embed = embedding(binder.claim(decoder, family.embedding))
    last_norm = binder.claim(decoder, family.final_norm)

    claimed = {id(parameter) for module in binder.claimed for parameter in module.parameters()}
    for name, parameter in decoder.named_parameters():
        if id(parameter) not in claimed:
            raise NotExpressibleError(f"its family has no role for {name}")
    kind = KvSharingDecoder if family.sharing_query else FusedDecoder
    final_norm = norm(last_norm) if here.stop == len(modules) else last_norm
    return kind(config, embed, layers, here, final_norm)


class _Binder:
    def __init__(
        self,
        family: Family,
        config: Any,
        rotary_of: Callable[[nn.Module], Rotary],
        mlp_chunk_tokens: int,
    ) -> None:
        self.claimed: set[nn.Module] = set()
        self._family, self._config, self._rotary_of = family, config, rotary_of
        self._activation = activation_name(family.activation(config))
        self._mlp_chunk_tokens = mlp_chunk_tokens

    def claim(self, parent: nn.Module, path: str) -> nn.Module:
        module = _child(parent, path)
        self.claimed.add(module)
        return module

    def layer(self, layer: nn.Module, index: int) -> FusedLayer:
        family, attention = self._family, self._attention(layer)
        mlp = self._mixture(layer, index) or self._mlp(_child(layer, family.mlp))
        # A router needs float input, and each expert smooths it in its own way.
        mlp_input = mlp.gate_up.int8 if isinstance(mlp, GatedMlp) else None
        return FusedLayer(
            norm(self.claim(layer, family.input_norm), feeds=attention.qkv.int8),
            attention,
            norm(self.claim(layer, family.post_norm), feeds=mlp_input),
            mlp,
        )

    def _attention(self, layer: nn.Module) -> SelfAttention:
        family, role = self._family, partial(self.claim, layer)
        rotary = self._rotary_of(layer)
        if (query := _present(layer, family.query_norm)) and family.key_norm:
            norms = norm(role(query)), norm(role(family.key_norm))
            rotary = rotary.with_norms(*norms, family.norm_after_rotary)
        return SelfAttention(
            column_linear(role(_present(layer, family.sharing_query) or family.qkv)),
            rotary,
            attention_layer(role(family.attention)),
            row_linear(role(family.output)),
        )

    def _mlp(self, mlp: nn.Module) -> GatedMlp:
        gate_up = column_linear(self.claim(mlp, self._family.gate_up))
        down = row_linear(self.claim(mlp, self._family.down))
        return GatedMlp(gate_up, down, self._activation, self._mlp_chunk_tokens)

    def _mixture(self, layer: nn.Module, index: int) -> Mixture | None:
        family = self._family
        if family.routing is None or not _present(layer, family.router):
            return None
        shared = _present(layer, family.shared_expert)
        return mixture(
            replicated_linear(self.claim(layer, family.router)),
            family.routing(self._config, index),
            [self._mlp(expert) for expert in _child(layer, family.experts).children()],
            self._mlp(_child(layer, shared)) if shared else None,
        )


def _child(parent: nn.Module, path: str) -> nn.Module:
    try:
        return parent.get_submodule(path)
    except AttributeError:
        raise NotExpressibleError(f"{type(parent).__name__} has no {path}") from None


def _present(parent: nn.Module, path: str | None) -> str | None:
    """For the roles that only some layers, or some configs, fill."""
    return path if any(name == path for name, _ in parent.named_modules()) else None


def _rotary_finder(
    decoder: nn.Module, family: Family, positions: int
) -> Callable[[nn.Module], Rotary]:
    """Transformers keeps one rotary module in the decoder; vLLM keeps one beside each attention."""
    if type(decoder).__module__.startswith("transformers."):
        rotary = rotary_from_transformers(_child(decoder, "rotary_emb"), positions)
        return lambda layer: rotary
    table_of = cache(partial(rotary_from_vllm, positions=positions))  # layers share the module
    path = family.attention.rpartition(".")[0] + ".rotary_emb"
    return lambda layer: table_of(_child(layer, path))
