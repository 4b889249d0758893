"""What the decoders and the encoders that the plugin builds have in common."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import product
from typing import ClassVar

from torch import Tensor, nn
from vllm.model_executor.models.utils import AutoWeightsLoader, WeightsMapper
from vllm.sequence import IntermediateTensors

from vllm_backend_models.spec import Family

NamedTensors = Iterable[tuple[str, Tensor]]


class SpecModel(nn.Module):
    """A model that is built from its family's specs, with the checkpoints' names."""

    family: ClassVar[Family]
    hf_to_vllm_mapper: ClassVar = WeightsMapper()
    """From checkpoints' names of modules to ours. vLLM applies it to a quantization config."""
    packed_modules_mapping: ClassVar[dict[str, list[str]]]

    def split_linears(self, weights: NamedTensors) -> NamedTensors:
        """Yields the checkpoint's tensors, with each linear's weight its own [outputs, inputs]."""
        return weights

    def load_weights(self, weights: NamedTensors) -> set[str]:
        loader, mapper = self._loader
        return loader.load_weights(self.split_linears(weights), mapper=mapper)

    @cached_property
    def _loader(self) -> tuple[AutoWeightsLoader, WeightsMapper]:
        # Making one walks every module, and a conversion loads each tensor on its own.
        return AutoWeightsLoader(self), WeightsMapper(orig_to_new_stacked=dict(self._fused_names()))

    def _fused_names(self) -> Iterator[tuple[str, tuple[str, str | int]]]:
        for fused, parts in self.packed_modules_mapping.items():
            is_qkv, parents = len(parts) == 3, [""]
            if is_qkv:  # Some layers, and some encoders, keep those projections apart.
                modules = (name.rpartition(".") for name, _ in self.named_modules())
                parents = [parent for parent, _, name in modules if name == fused]
            for parent, (index, part) in product(parents, enumerate(parts)):
                yield f"{parent}.{part}.", (f"{parent}.{fused}.", "qkv"[index] if is_qkv else index)

    def forward(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        intermediate_tensors: IntermediateTensors | None = None,
        inputs_embeds: Tensor | None = None,
    ) -> Tensor | IntermediateTensors:
        raise RuntimeError(f"{type(self).__name__} has no forward until the plugin installs one.")
