"""Decides whether a model can be served here. `serve`, `doctor` and `quantize` all ask this."""

from functools import cached_property

from vllm.config import LoadConfig, VllmConfig
from vllm.transformers_utils.config import get_safetensors_params_metadata

from vllm_backend_plugin.startup import conversions, schemes
from vllm_backend_plugin.startup.memory import MemoryPlan, plan_memory, require_shared_memory
from vllm_backend_plugin.weights.sources import hub
from vllm_backend_plugin.weights.sources.files import NAMINGS, Checkpoint


def reads_checkpoint(load: LoadConfig) -> bool:
    """Tells whether the load format is one of vLLM's default loader, which ours replace."""
    return load.load_format in ("auto", *NAMINGS)


class Verdict:
    """The checks on a config that `checked_config` has passed. They read or fetch no weights."""

    def __init__(self, config: VllmConfig, converts_here: bool = False) -> None:
        """Set `converts_here` if this process will convert the model instead of serving it."""
        self._config, self._converts_here = config, converts_here
        model = config.model_config
        place = model.model, model.revision
        self.load = hub.with_settled_format(config.load_config, *place, model.config_format)

    @cached_property
    def checkpoint(self) -> Checkpoint | None:
        """The model's files, unless they have yet to be downloaded."""
        model = self._config.model_config
        return hub.checkpoint_on_disk(model.model, model.revision, self.load)

    @cached_property
    def memory(self) -> MemoryPlan | None:
        """What the model needs and what there is, unless the hub does not tell its size."""
        model = self._config.model_config
        if self.checkpoint:
            headers = self.checkpoint.headers
        elif not (headers := get_safetensors_params_metadata(model.model, revision=model.revision)):
            return None
        in_int8 = schemes.is_to_be_converted(self._config)
        return plan_memory(self._config, headers, in_int8, self._converts, self._converts_here)

    def require_servable(self, always_build: bool = False) -> None:
        require_shared_memory(self._config.parallel_config.local_world_size)
        if self.memory:
            self.memory.require_room()
        config = self._config
        if self.checkpoint and config.quant_config and not schemes.is_to_be_converted(config):
            schemes.examine_checkpoint(config, self.checkpoint)
        # Where no long work comes first, the worker is about to build the model anyway.
        if always_build or self._converts or self.checkpoint is None:
            from vllm_backend_plugin.startup.trial import build_without_weights

            build_without_weights(self._config)

    @cached_property
    def _converts(self) -> bool:
        if self._converts_here or not schemes.is_to_be_converted(self._config):
            return self._converts_here
        return not (self.checkpoint and conversions.is_converted(self._config, self.checkpoint))
