"""Gemma4's image encoder. Its projections stay apart, since each may clip its values."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

from vllm_backend_models.blocks.linear import Linear, replicated_linear
from vllm_backend_models.blocks.mlp import FusedMlp, Mlp
from vllm_backend_models.blocks.norm import head_norms
from vllm_backend_models.mixers.tower_attention import Patches
from vllm_backend_models.roles import Binder
from vllm_backend_models.spec import Layer, Tower
from vllm_backend_models.towers import Forwards, FusedTower
from vllm_backend_ops import ops
from vllm_backend_ops.formats.weight import Weight


@dataclass(frozen=True)
class _Clipped(Weight):
    unclipped: Linear
    inputs: tuple[float, float]
    outputs: tuple[float, float]

    def linear(self, x: Tensor, *_: Any) -> Tensor:
        return self.unclipped(x.clamp(*self.inputs)).clamp_(*self.outputs)


@dataclass(frozen=True)
class _SideBySide(Weight):
    parts: tuple[Linear, ...]

    def linear(self, x: Tensor, *_: Any) -> Tensor:
        return torch.cat([part(x) for part in self.parts], dim=1)


def _projection(binder: Binder, layer: nn.Module, path: str) -> Linear:
    module: Any = binder.claim(layer, path)
    linear = replicated_linear(module.linear)
    if not module.use_clipped_linears:
        return linear
    inputs = module.input_min.item(), module.input_max.item()
    return Linear(_Clipped(linear, inputs, (module.output_min.item(), module.output_max.item())))


@dataclass(frozen=True)
class _Mlp(Mlp):
    def bind(self, binder: Binder, layer: nn.Module, summed: bool = True) -> FusedMlp:
        gate, up, down = (
            _projection(binder, layer, f"mlp.{name}_proj") for name in ("gate", "up", "down")
        )
        gate_up = Linear(_SideBySide((gate, up)))
        return FusedMlp(gate_up, down, self.op_activation, True, binder.mlp_chunk_tokens)


def _in_halves(heads: Tensor) -> Tensor:
    """Each axis rotates within its own half of a head. This puts the pairs half a head apart."""
    return heads.unflatten(-1, (2, 2, -1)).transpose(-3, -2).flatten(-3)


class _Attention:
    def bind(self, binder: Binder, layer: nn.Module) -> "_FusedAttention":
        size: Any = layer.get_submodule("self_attn").head_dim
        modules = [binder.claim(layer, f"self_attn.{x}_norm") for x in "qk"]
        query, key = head_norms(modules[0], modules[1], size)
        *qkv, output = (_projection(binder, layer, f"self_attn.{x}_proj") for x in "qkvo")
        weights = _in_halves(query.weight), _in_halves(key.weight)
        return _FusedAttention(qkv, output, *weights, query.eps)


@dataclass(frozen=True)
class _FusedAttention:
    qkv: list[Linear]
    output: Linear
    query_norm: Tensor
    key_norm: Tensor
    eps: float
    int8_input = None

    def __call__(
        self,
        batch: Any,
        hidden_states: Tensor,
        residual: Tensor | None,
        smooth_quant_scale: Tensor | None,
    ) -> Tensor:
        shape = len(hidden_states), -1, len(self.query_norm)
        query, key, value = (each(hidden_states).view(shape) for each in self.qkv)
        heads = _in_halves(query), _in_halves(key), ops.head_norm(value, None, self.eps)
        norms = {"query_norm": self.query_norm, "key_norm": self.key_norm, "norm_eps": self.eps}
        return self.output(batch.attend(*heads, 1.0, **norms))


def _layer(config: Any) -> Layer:
    return Layer(
        _Attention(),
        _Mlp(config.vision_config.hidden_activation),
        mixer_output_norm="post_attention_layernorm",
        post_norm="pre_feedforward_layernorm",
        feed_forward_output_norm="post_feedforward_layernorm",
    )


def _forwards(encoder: Any, fused: FusedTower) -> Forwards:
    def encode(
        inputs_embeds: Tensor, attention_mask: Tensor, pixel_position_ids: Tensor
    ) -> BaseModelOutput:
        """Encodes each image without its padding, which the pooler passes over."""
        output: Any = torch.zeros_like(inputs_embeds)
        for index, real in enumerate(attention_mask):
            item, positions = inputs_embeds[index, real].float(), pixel_position_ids[index, real]
            tables = encoder.rotary_emb(item, positions[None])
            angles = (_in_halves(each[0]).chunk(2, dim=1)[0] for each in tables)
            patches = Patches(torch.tensor([0, len(item)]), *angles)
            output[index, real] = fused.encode(item, patches).to(output.dtype)
        return BaseModelOutput(output)

    return {encoder: encode}


TOWER = Tower(
    "vision_tower.encoder",
    _layer,
    forwards=_forwards,
    arguments=("inputs_embeds", "attention_mask", "pixel_position_ids"),
)
