"""A model's forward, as the base functions called on its blocks. Activations are float32."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, cast

import torch
from torch import Tensor
from vllm.sequence import IntermediateTensors

from vllm_backend_models.batch import Batch
from vllm_backend_models.blocks.norm import Join, NoNorm, Norm
from vllm_backend_models.decoder import (
    decoder_layer_forward_base,
    decoder_model_forward_base,
    decoder_model_forward_base_pp,
    hunyuan_decoder_layer_forward_base,
)
from vllm_backend_ops import ops
from vllm_backend_ops.formats.weight import Int8Input


class Mixer(Protocol):
    @property
    def int8_input(self) -> Int8Input | None:
        """If set, the norm before the mixer quantizes its input this way."""

    def __call__(
        self,
        batch: Batch,
        hidden_states: Tensor,
        residual: Tensor | None,
        smooth_quant_scale: Tensor | None,
    ) -> Any:
        """Returns the mixed tokens plus the residual."""


@dataclass(frozen=True, slots=True)
class FusedLayer:
    input_norm: Norm | NoNorm
    mixer: Mixer
    post_norm: Norm | NoNorm
    feed_forward: Callable[..., Tensor]
    residual_after_norm: bool = False
    parallel_residual: bool = False
    mixer_join: Join | None = None
    feed_forward_join: Join | None = None
    ending: Callable[[Batch, Tensor], Tensor] | None = None

    def __call__(self, batch: Batch, hidden_states: Tensor, *kv_states: Any) -> Any:
        """Runs the layer. One that shares keys and values also takes and returns `kv_states`."""
        base: Any = hunyuan_decoder_layer_forward_base if kv_states else decoder_layer_forward_base
        output = base(
            batch,
            hidden_states,
            self.input_norm,
            self.mixer,
            self.post_norm,
            self.feed_forward,
            *kv_states,
            apply_residual_connection_post_layernorm=self.residual_after_norm,
            position_name="batch",
            input_norm_fuse_en=self.input_norm.quantizes is not None,
            post_norm_fuse_en=self.post_norm.quantizes is not None,
            parallel_residual=self.parallel_residual,
            attn_join=self.mixer_join,
            mlp_join=self.feed_forward_join,
        )
        return self.ending(batch, output) if self.ending else output

    def write_cache(self, batch: Batch, hidden_states: Tensor) -> None:
        """Adds the tokens to the layer's KV cache, and skips all else. It must be an attention."""
        normed, mixer = self.input_norm(hidden_states), cast("Any", self.mixer)
        mixer.write_cache(batch, *(normed if isinstance(normed, tuple) else (normed, None)))


@dataclass(frozen=True)
class FusedDecoder:
    """This pipeline stage's part of a decoder. `layers` has None for other stages' layers."""

    config: Any
    embedding: Callable[[Tensor], Tensor]
    layers: Sequence[Any]
    here: range
    final_norm: Callable[[Tensor], Any]
    rows: Tensor
    """An int32 `arange` over the most tokens in a step."""
    before_step: Sequence[Callable[[Batch], Batch]]
    layer_inputs: Callable[[Batch, Tensor], Sequence[Tensor]] | None

    def prepare(self, batch: Batch) -> Batch:
        """Runs the `before_step` hooks, which no graph can hold."""
        for change in self.before_step:
            batch = change(batch)
        return batch

    def __call__(self, batch: Batch) -> Tensor | IntermediateTensors:
        inputs: Any = batch.token_ids if batch.embeddings is None else batch.embeddings
        embed = self.embedding if batch.embeddings is None else self._in_float32
        if self.layer_inputs is None:
            return self._stage(batch, inputs, embed)
        batch = replace(batch, layer_inputs=self.layer_inputs(batch, embedded := embed(inputs)))
        return self._stage(batch, embedded, lambda same: same)

    def make_empty_intermediate_tensors(
        self, batch_size: int, dtype: torch.dtype, device: torch.device
    ) -> IntermediateTensors:
        return IntermediateTensors(
            {
                name: torch.zeros(batch_size, width, dtype=torch.float32, device=device)
                for name, width in self._received_widths().items()
            }
        )

    def _received_widths(self) -> dict[str, int]:
        return {"hidden_states": self.config.hidden_size}

    def _in_float32(self, embeddings: Tensor) -> Tensor:
        """Converts embeddings to float32 by an op, so that a graph can hold the conversion."""
        return ops.embedding(self.rows[: len(embeddings)], embeddings)

    def tapping(self, taps: Sequence[int], states: list[Tensor]) -> "FusedDecoder":
        """Returns a decoder that appends the inputs of the layers `taps` to `states`.

        The index after the last layer stands for the last norm.
        """

        def tapped(function: Callable[..., Any], place: int) -> Callable[..., Any]:
            def call(*arguments: Any) -> Any:
                states.append(arguments[place])
                return function(*arguments)

            return call

        layers = [tapped(each, 1) if i in taps else each for i, each in enumerate(self.layers)]
        last = tapped(self.final_norm, 0) if len(layers) in taps else self.final_norm
        return replace(self, layers=layers, final_norm=last)

    def _stage(self, batch: Batch, inputs: Any, embed: Any) -> Tensor | IntermediateTensors:
        if len(self.here) == len(self.layers):
            return decoder_model_forward_base(inputs, batch, self.layers, embed, self.final_norm)
        layers = self.layers, self.here.start, self.here.stop
        return decoder_model_forward_base_pp(
            inputs, batch, batch.received, *layers, embed, self.final_norm
        )
