"""Builds a loaded model's forward from the base functions, checking each role as it goes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.models.utils import PPMissingLayer
from vllm.sequence import IntermediateTensors

from vllm_backend_models.blocks.attention import SelfAttention, attention_layer
from vllm_backend_models.blocks.linear import column_linear, row_linear
from vllm_backend_models.blocks.mlp import GatedMlp, activation_name
from vllm_backend_models.blocks.norm import Norm, norm
from vllm_backend_models.blocks.rotary import Rotary, rotary_from_transformers, rotary_from_vllm
from vllm_backend_models.decoder import decoder_layer_forward_base, decoder_model_forward_base_pp
from vllm_backend_models.family import Family, NotExpressibleError


@dataclass(frozen=True, slots=True)
class FusedLayer:
    input_norm: Norm
    attention: SelfAttention
    post_norm: Norm
    mlp: GatedMlp

    def __call__(self, positions: Tensor, hidden_states: Tensor) -> Tensor:
        return decoder_layer_forward_base(
            positions,
            hidden_states,
            self.input_norm,
            self.attention,
            self.post_norm,
            self.mlp,
            input_norm_fuse_en=self.input_norm.feeds is not None,
            post_norm_fuse_en=self.post_norm.feeds is not None,
        )


class FusedDecoder:
    """This pipeline stage's part of a decoder, with float32 activations."""

    def __init__(
        self, decoder: nn.Module, family: Family, config: Any, positions: int, mlp_chunk_tokens: int
    ) -> None:
        for option in family.inexpressible_options:
            if getattr(config, option, None):
                raise NotExpressibleError(f"its config sets {option}")
        self._family = family
        self._activation = activation_name(family.activation(config))
        self._mlp_chunk_tokens = mlp_chunk_tokens
        self._hidden_size = config.hidden_size
        self._claimed: set[nn.Module] = set()
        self._rotary_of = _rotary_finder(decoder, family, positions)

        modules = list(_child(decoder, family.layers).children())
        here = [i for i, module in enumerate(modules) if not isinstance(module, PPMissingLayer)]
        self.start_layer, self.end_layer = here[0], here[-1] + 1
        self.layers = [self._bind_layer(m) if i in here else m for i, m in enumerate(modules)]
        self._embedding = self._claim(decoder, family.embedding)
        final_norm = self._claim(decoder, family.final_norm)
        self._final_norm = norm(final_norm) if self.end_layer == len(modules) else final_norm

        claimed = {id(parameter) for module in self._claimed for parameter in module.parameters()}
        for name, parameter in decoder.named_parameters():
            if id(parameter) not in claimed:
                raise NotExpressibleError(f"its family has no role for {name}")

    def forward(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        intermediate_tensors: IntermediateTensors | None = None,
        inputs_embeds: Tensor | None = None,
    ) -> Tensor | IntermediateTensors:
        return decoder_model_forward_base_pp(
            input_ids,
            positions,
            intermediate_tensors,
            self.layers,
            self.start_layer,
            self.end_layer,
            lambda ids: self._embedding(ids).float(),
            self._final_norm,
            None if inputs_embeds is None else inputs_embeds.float(),
        )

    def make_empty_intermediate_tensors(
        self, batch_size: int, dtype: torch.dtype, device: torch.device
    ) -> IntermediateTensors:
        hidden = torch.zeros(batch_size, self._hidden_size, dtype=torch.float32, device=device)
        return IntermediateTensors({"hidden_states": hidden})

    def _claim(self, parent: nn.Module, path: str) -> nn.Module:
        module = _child(parent, path)
        self._claimed.add(module)
        return module

    def _bind_layer(self, layer: nn.Module) -> FusedLayer:
        family, role = self._family, partial(self._claim, layer)
        rotary = self._rotary_of(layer)
        if family.query_norm and family.key_norm:
            query, key = norm(role(family.query_norm)), norm(role(family.key_norm))
            rotary = replace(rotary, query_norm=query.weight, key_norm=key.weight, norm_eps=key.eps)
        qkv, gate_up = column_linear(role(family.qkv)), column_linear(role(family.gate_up))
        attention = attention_layer(role(family.attention))
        output, down = row_linear(role(family.output)), row_linear(role(family.down))
        return FusedLayer(
            norm(role(family.input_norm), feeds=qkv.int8),
            SelfAttention(qkv, rotary, attention, output),
            norm(role(family.post_norm), feeds=gate_up.int8),
            GatedMlp(gate_up, down, self._activation, self._mlp_chunk_tokens),
        )


def _child(parent: nn.Module, path: str) -> nn.Module:
    try:
        return parent.get_submodule(path)
    except AttributeError:
        raise NotExpressibleError(f"{type(parent).__name__} has no {path}") from None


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
