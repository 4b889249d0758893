"""The per-request state of recurrent layers, kept in the pages of vLLM's hybrid cache manager."""

from copy import copy
from typing import Any

import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.v1.attention.backend import AttentionBackend
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum

from vllm_backend_models.batch import Pages, PagesBuilder
from vllm_backend_models.roles import Binder, NotExpressibleError

STATE_DTYPES = torch.float32, torch.float32


def without_speculation(config: VllmConfig) -> VllmConfig:
    """Returns a config by which vLLM reserves no recurrent state for drafts. We need none."""
    plain = copy(config)
    plain.speculative_config = None
    return plain


class OnOurState:
    """Marks a recurrent layer whose state our ops keep."""

    def get_attn_backend(self) -> type[AttentionBackend]:
        return RecurrentBackend

    def get_kv_cache_config(self, vllm_config: VllmConfig) -> Any:
        return MambaBase.get_kv_cache_config(self, without_speculation(vllm_config))

    def get_cache_checkpoint_alignment(self) -> None:
        """Offers no checkpoints: our scans keep only the state after a step's last token."""


def claim_stateful(binder: Binder, layer: nn.Module, path: str) -> Any:
    if not isinstance(block := binder.claim(layer, path), OnOurState):
        raise NotExpressibleError(f"its {type(block).__name__} is not the plugin's")
    return block


def matrices(state: torch.Tensor) -> torch.Tensor:
    """Views each head's state as the scans' [key size, value size]. vLLM has it the other way."""
    slots, heads, value_size, key_size = state.shape
    return state.view(slots, heads, key_size, value_size)


class RecurrentState(OnOurState, nn.Module, MambaBase):
    """Registers a mixer's state with vLLM. `kv_cache` has a tensor for each declared shape."""

    kv_cache: tuple[torch.Tensor, ...]

    def __init__(
        self, vllm_config: VllmConfig, prefix: str, shapes: tuple[tuple[int, ...], ...]
    ) -> None:
        super().__init__()
        self.prefix, self._shapes = prefix, shapes
        vllm_config.compilation_config.static_forward_context[prefix] = self

    def get_state_shape(self) -> tuple[tuple[int, ...], ...]:
        return self._shapes

    def get_state_dtype(self) -> tuple[torch.dtype, ...]:
        return STATE_DTYPES

    @property
    def mamba_type(self) -> MambaAttentionBackendEnum:
        return MambaAttentionBackendEnum.CUSTOM


class RecurrentBackend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "RECURRENT"

    @staticmethod
    def get_builder_cls() -> type["SlotFinder"]:
        return SlotFinder

    @classmethod
    def is_ssm(cls) -> bool:
        return True


class SlotFinder(PagesBuilder):
    """Builds `Pages` whose `slot_mapping` has each request's state slot, in a fixed buffer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        requests = self.vllm_config.scheduler_config.max_num_seqs
        self._slots = torch.zeros(requests, dtype=torch.int32, device=self.device)

    def build(self, *args: Any, **kwargs: Any) -> Pages:
        pages = super().build(*args, **kwargs)
        # With prefix caching, vLLM moves the state on to the block of the step's last token.
        blocks = (pages.seq_lens[:, None].long() - 1).clamp(min=0) // self.kv_cache_spec.block_size
        pages.slot_mapping = self._slots[: len(blocks)]
        torch.gather(pages.block_table_tensor, 1, blocks, out=pages.slot_mapping[:, None])
        return pages
