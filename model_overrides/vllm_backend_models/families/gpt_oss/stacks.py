"""Takes apart the tensors in which GPT-OSS's checkpoints stack a layer's experts."""

from collections.abc import Iterable

from torch import Tensor

from vllm_backend_models.building.model import DefinedModel
from vllm_backend_models.building.spec_model import NamedTensors


def is_stacked(name: str) -> bool:
    return name.rpartition(".")[0].endswith(".experts")


def each_expert(stacked: str, suffix: str, tensors: Iterable[Tensor]) -> NamedTensors:
    """Yields each expert's tensors by name, separating the interleaved rows of gate and up."""
    experts, _, linear = stacked.rpartition(".")
    parts = DefinedModel.packed_modules_mapping.get(linear, [linear])
    for index, tensor in enumerate(tensors):
        for first, part in enumerate(parts):
            yield f"{experts}.{index}.{part}.{suffix}", tensor[first :: len(parts)].clone()
