"""Takes a step's small inputs from the host to a device with its own memory, in one copy."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from vllm.sequence import IntermediateTensors

from vllm_backend_models.batch import Batch, Pages

_ALIGNMENT = 16


class Uploads:
    """Inputs of the same shapes always land at the same addresses, so that graphs can read them."""

    def __init__(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self._buffer = torch.empty(0, dtype=torch.uint8, device=device)

    def __call__(
        self, batch: Batch, others: Mapping[str, Tensor]
    ) -> tuple[Batch, dict[str, Tensor]]:
        """Returns the batch and the `others` on the device, where they last until the next call."""
        given: dict[Hashable, Tensor] = {}
        if batch.positions.is_cpu:
            batch = replace(batch, last_position=int(batch.positions.max()))

        def note(tensor: Tensor) -> Tensor:
            return given.setdefault(_identity(tensor), tensor) if tensor.is_cpu else tensor

        _with_each_tensor(batch, note)
        for tensor in others.values():  # They come last, so they do not move the batch.
            note(tensor)
        copies = dict(zip(given, self._copy([*given.values()]), strict=True))

        def find(tensor: Tensor) -> Tensor:
            return copies[_identity(tensor)] if tensor.is_cpu else tensor

        return _with_each_tensor(batch, find), {name: find(each) for name, each in others.items()}

    def _copy(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        *starts, size = accumulate((x.nbytes + -x.nbytes % _ALIGNMENT for x in tensors), initial=0)
        if size > len(self._buffer):
            with torch.inference_mode(False):
                self._buffer = self._buffer.new_empty(1 << (size - 1).bit_length())

        def places(memory: Tensor) -> list[Tensor]:
            pairs = zip(tensors, starts, strict=True)
            return [memory[at : at + x.nbytes].view(x.dtype).view(x.shape) for x, at in pairs]

        # This memory is new, so no later step can change it before the device has read it.
        staged = torch.empty(size, dtype=torch.uint8)
        for place, tensor in zip(places(staged), tensors, strict=True):
            place.copy_(tensor)
        self._buffer[:size].copy_(staged, non_blocking=True)
        return places(self._buffer)


def _identity(tensor: Tensor) -> Hashable:
    """Tells views of the same values alike, since each group of layers has its own of some."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _with_each_tensor(batch: Batch, change: Callable[[Tensor], Tensor]) -> Batch:
    def changed(values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: change(each) for name, each in values.items() if isinstance(each, Tensor)}

    own = changed({name: getattr(batch, name) for name in Batch.__match_args__})
    distinct = {id(each): each for each in batch.pages.values()}
    pages: dict[int, Pages] = {key: replace(x, **changed(vars(x))) for key, x in distinct.items()}
    own["pages"] = {layer: pages[id(each)] for layer, each in batch.pages.items()}
    own["received"] = batch.received and IntermediateTensors(changed(batch.received.tensors))
    return replace(batch, **own, layer_inputs=[*map(change, batch.layer_inputs)])
