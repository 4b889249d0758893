"""Finds the modules that play a spec's roles, and checks that every weight has one."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from vllm.lora.layers import BaseLayerWithLoRA
from vllm.model_executor.layers.pooler import Pooler
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from vllm_backend_models.batch import Batch

T = TypeVar("T")
_HEADS = ParallelLMHead, Pooler


class NotExpressibleError(Exception):
    """The loaded model is not what its family describes, so it must keep vLLM's forward."""


@dataclass
class Binder:
    """The state of one pass that binds specs to a decoder's modules, and tracks those used."""

    decoder: nn.Module
    max_positions: int
    max_step_tokens: int
    mlp_chunk_tokens: int
    with_lora: bool = False
    """Whether to bind vLLM's LoRA wrappers, or the base layers inside them."""
    before_step: list[Callable[[Batch], Batch]] = field(default_factory=list)
    """Hooks that transform each step's batch first, outside any graph."""
    _claimed: set[nn.Module] = field(default_factory=set)
    _shared: dict[Hashable, Any] = field(default_factory=dict)

    @property
    def device(self) -> torch.device:
        return next(self.decoder.parameters()).device

    @cached_property
    def rows(self) -> Tensor:
        """An int32 `arange` over the most tokens in a step."""
        return torch.arange(self.max_step_tokens, dtype=torch.int32, device=self.device)

    def claim(self, parent: nn.Module, path: str) -> nn.Module:
        """Returns the module at `path`, and notes that its weights are used."""
        self._claimed.add(module := child(parent, path))
        return module if self.with_lora else without_lora(module)

    def shared(self, key: Hashable, make: Callable[[], T]) -> T:
        """Makes something once for all the layers that ask for it by `key`."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def require_all_claimed(self) -> None:
        heads = (each for each in self.decoder.children() if isinstance(each, _HEADS))
        claimed = {id(each) for module in (*self._claimed, *heads) for each in module.parameters()}
        for name, parameter in self.decoder.named_parameters():
            if id(parameter) not in claimed:
                raise NotExpressibleError(f"its family has no role for {name}")


def child(parent: nn.Module, path: str) -> nn.Module:
    try:
        return parent.get_submodule(path)
    except AttributeError:
        raise NotExpressibleError(f"{type(parent).__name__} has no {path}") from None


def without_lora(module: nn.Module) -> nn.Module:
    return module.base_layer if isinstance(module, BaseLayerWithLoRA) else module
