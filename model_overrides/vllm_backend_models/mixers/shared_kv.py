"""Attention whose layers share keys and values, and the decoder that carries those along."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from vllm.distributed import get_tp_group
from vllm.sequence import IntermediateTensors

from vllm_backend_models.batch import Batch
from vllm_backend_models.decoder import hunyuan_decoder_model_forward_base_pp
from vllm_backend_models.fused import FusedDecoder
from vllm_backend_models.mixers.attention import Attention, FusedAttention
from vllm_backend_models.roles import Binder
from vllm_backend_models.sharing_groups import SHARED_KV_NAMES, KvStates, share_factor


@dataclass(frozen=True)
class SharedAttention(Attention):
    """Attention that shares keys and values. Where it is given them, `qkv` makes only queries."""

    def bind(self, binder: Binder, layer: nn.Module) -> FusedAttention:
        return FusedSharedAttention(*self._parts(binder, layer))


class FusedSharedAttention(FusedAttention):
    def __call__(
        self,
        batch: Batch,
        hidden_states: Tensor,
        residual: Tensor | None,
        smooth_quant_scale: Tensor | None,
        kv_states: KvStates | None = None,
    ) -> tuple[Tensor, KvStates]:
        """Attends, and passes on the shared keys and values as they are before the rotary."""
        query = self.qkv(hidden_states, smooth_quant_scale)
        if kv_states is None:
            query, key, value = self.split(query)
            kv_states = key, value
        return self.output(self.attend(batch, query, *kv_states), None, residual), kv_states


class KvSharingDecoder(FusedDecoder):
    """A decoder that sends shared keys and values on to the next pipeline stage.

    vLLM takes what travels between stages to be the same on every tensor-parallel rank, so the
    ranks' keys and values are concatenated for the transfer.

    So the ranks' keys and values are put side by side for the journey.
    """

    def _received_widths(self) -> dict[str, int]:
        widths = super()._received_widths()
        if self.here.start % share_factor(self.config):
            width = self.layers[self.here.start].mixer.kv_width * get_tp_group().world_size
            widths |= dict.fromkeys(SHARED_KV_NAMES, width)
        return widths

    def _stage(self, batch: Batch, inputs: Any, embed: Any) -> Tensor | IntermediateTensors:
        ranks, received = get_tp_group(), batch.received
        if received is not None:
            received = _with_shared_kv(
                received, lambda kv: kv.chunk(ranks.world_size, dim=-1)[ranks.rank_in_group]
            )
        layers = self.layers, self.here.start, self.here.stop
        output = hunyuan_decoder_model_forward_base_pp(
            self.config, inputs, batch, received, *layers, embed, self.final_norm
        )
        return output if isinstance(output, Tensor) else _with_shared_kv(output, ranks.all_gather)


def _with_shared_kv(
    tensors: IntermediateTensors, change: Callable[[Tensor], Tensor]
) -> IntermediateTensors:
    return IntermediateTensors(
        {name: change(t) if name in SHARED_KV_NAMES else t for name, t in tensors.items()}
    )
