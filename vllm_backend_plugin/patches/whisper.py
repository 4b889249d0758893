"""Lets vLLM's Whisper load quantized weights."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.models.utils import AutoWeightsLoader

from vllm_backend_plugin.patches.registry import Method, PatchSet

WHISPER_PATCHES = PatchSet(
    "vLLM's Whisper drops every tensor of its head, and clears the keys' bias only in float."
)
_HEAD = "proj_out."


@WHISPER_PATCHES.wraps(
    "vllm.model_executor.models.whisper.WhisperForConditionalGeneration.load_weights"
)
def _load_quantized_too(original: Method, self: Any, weights: Iterable[tuple[str, Tensor]]) -> Any:
    head: list[tuple[str, Tensor]] = []
    keys: set[str] = set()

    def noted() -> Iterator[tuple[str, Tensor]]:
        for name, tensor in weights:
            module, _, part = name.rpartition(".")
            if name.startswith(_HEAD) and part != "weight":
                head.append((name, tensor))
            elif module.endswith(".k_proj"):
                keys.add(module)
            yield name, tensor

    loaded = original(self, noted())
    # A bias of the keys adds the same to all of a query's scores, so none is ever needed.
    zeros = torch.zeros(self.config.d_model, dtype=self.dtype)
    original(self, [(f"{module}.bias", zeros) for module in keys])
    return loaded | AutoWeightsLoader(self).load_weights(head)
