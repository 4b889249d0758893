"""The first ChatGLM-6B. Its names and maths are those of its makers' modeling_chatglm.py.

Its prompt ends in a mask token and a start token. All that comes before the start token sees
itself in both directions. From there on a token keeps the mask's position, and counts up a second.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from vllm.model_executor.models.utils import WeightsMapper

from vllm_backend_errors import RefusalError
from vllm_backend_models.batch import Batch
from vllm_backend_models.building.layer import LayerBuilder
from vllm_backend_models.building.model import DefinedModel
from vllm_backend_models.building.packed import unpacked
from vllm_backend_models.building.spec_model import NamedTensors
from vllm_backend_models.mixers.rotary import AxisAngles, Rotary
from vllm_backend_models.roles import Binder
from vllm_backend_models.spec import Attention, Family, Layer, Mlp, Prompts, Residual

_THETA = 10_000.0


def _ending(config: Any) -> list[int]:
    return [config.gmask_token_id, config.bos_token_id]


def _check_prompt(config: Any, tokens: Sequence[int], images: int) -> None:
    marks = _ending(config)
    if list(tokens[-2:]) != marks or {*marks, config.mask_token_id} & set(tokens[:-2]):
        raise RefusalError(
            "A ChatGLM-6B prompt must end in [gMASK] and <sop>, which its tokenizer adds, and hold "
            "no other mask: filling in a [MASK] is not supported."
        )


def _amend_config(config: Any) -> None:
    """Gives ChatGLM-6B its own architecture. Only one key tells its config from ChatGLM2's."""
    if hasattr(config, "position_encoding_2d"):
        config.architectures = list(FAMILY.architectures)
        config.one_position = not config.position_encoding_2d
        config.rms_norm_eps = config.layernorm_epsilon
        config.tie_word_embeddings = False  # Its checkpoints store the head.


FAMILY = Family(
    "ChatGLM-6B",
    architectures=("ChatGLM6BForCausalLM",),
    layer=lambda config, _: Layer(
        Attention("attention", output="dense"),
        Mlp("gelu_new", up="dense_h_to_4h", down="dense_4h_to_h", gated=False),
        residual=Residual(after_norm=True, scale=(2 * config.num_hidden_layers) ** 0.5),
    ),
    decoder="transformer",
    embedding="word_embeddings",
    final_norm="final_layernorm",
    prompts=Prompts(whole=True, ending=_ending, check=_check_prompt),
    definition=f"{__name__}:ChatGlm6bForCausalLM",
    amend_config={"chatglm": _amend_config},
    refused_options=("pre_seq_len", "quantization_bit", "one_position"),
)


class TwoPositions(nn.Module):
    """The 2D rotary. Its positions come from prompt lengths, so they survive a preemption."""

    def __init__(self, head_size: int) -> None:
        super().__init__()
        self._pairs = head_size // 4  # Each position turns this many.

    def bind_rotary(self, binder: Binder) -> Rotary:
        frequencies = _THETA ** -(torch.arange(self._pairs).double() / self._pairs)
        angles = torch.arange(binder.max_positions)[:, None] * frequencies.repeat(2)
        table = torch.cat([angles.cos(), angles.sin()], dim=1).float()
        axes = AxisAngles(table, [0] * self._pairs + [1] * self._pairs, binder.max_step_tokens)
        binder.before_step += [_to_2d_positions, axes]
        return Rotary(axes.cos_sin)


def _to_2d_positions(batch: Batch) -> Batch:
    positions, pages = batch.positions, next(iter(batch.pages.values()))
    if batch.prompt_lens is None:  # This is the warm-up.
        return replace(batch, positions=positions.expand(2, -1))
    masks = (batch.prompt_lens - 2).repeat_interleave(pages.query_start_loc.diff())
    both = torch.stack([positions.minimum(masks), (positions - masks).clamp(min=0)])
    prefix_lens = batch.prompt_lens - 1 if pages.max_query_len > 1 else None
    return replace(batch, positions=both, prefix_lens=prefix_lens)


class ChatGlm6bForCausalLM(DefinedModel):
    family = FAMILY
    norm_class = nn.LayerNorm
    hf_to_vllm_mapper = WeightsMapper(orig_to_new_substr={"query_key_value": "qkv_proj"})
    lora_packing: ClassVar = {"qkv_proj": ["qkv_proj"]}

    @cached_property
    def _rotary(self) -> TwoPositions:
        return TwoPositions(self.config.hidden_size // self.config.num_attention_heads)

    def build_layer(self, builder: LayerBuilder, index: int) -> None:
        config, heads = self.config, self.config.num_attention_heads
        size = config.hidden_size // heads
        builder.attention(heads, heads, size, bias=True, output_bias=True, rotary=self._rotary)
        inner = getattr(config, "inner_hidden_size", None) or 4 * config.hidden_size
        builder.feed_forward(inner, bias=True)

    def split_linears(self, weights: NamedTensors) -> NamedTensors:
        parts = self.packed_modules_mapping["qkv_proj"]
        for name, tensor in weights:
            if ".query_key_value." in name:
                yield from unpacked(name, tensor, "query_key_value", parts, self._split_qkv)
            else:
                yield name, tensor

    def lora_outputs(self, name: str, lora_b: Tensor) -> Tensor:
        return torch.cat(self._split_qkv(lora_b)) if name.endswith(".qkv_proj") else lora_b

    def _split_qkv(self, outputs: Tensor) -> list[Tensor]:
        """Splits packed outputs, in which each half of a head has a half-split rotary of its own.

        Swapping the middle quarters of both queries and keys makes that one, and changes no score.
        """
        heads, swapped = self.config.num_attention_heads, [0, 2, 1, 3]
        query, key, value = outputs.unflatten(0, (heads, 3, 4, -1)).unbind(1)
        return [part.flatten(0, 2) for part in (query[:, swapped], key[:, swapped], value)]
