"""Has vLLM read the files that our rule finds, and no others."""

import math
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from torch import Tensor, nn
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME
from vllm.config import LoadConfig, ModelConfig
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from vllm_backend_errors import RefusalError
from vllm_backend_models.families import in_whole_model
from vllm_backend_models.gguf.naming import is_gguf
from vllm_backend_models.layers.checks import check_layers
from vllm_backend_plugin.system.pages import HUGE_PAGE, untouched_memory
from vllm_backend_plugin.weights.on_disk import empty_matrices
from vllm_backend_plugin.weights.plan import loader_options, plan_of
from vllm_backend_plugin.weights.schemes.parameters import refuse_oversized_floats
from vllm_backend_plugin.weights.sources import hub
from vllm_backend_plugin.weights.sources.files import open_shard


class CheckpointLoader(DefaultModelLoader):
    """vLLM's default loader, on the files of the load plan."""

    def __init__(self, load_config: LoadConfig) -> None:
        plan = plan_of(load_config)
        assert plan
        self.plan, self._files = plan, {plan.model: list(plan.files)}
        options = loader_options(load_config)
        if plan.quantized:
            options["enable_weights_track"] = True  # It refuses missing tensors.
        super().__init__(
            replace(load_config, load_format=plan.load_format, model_loader_extra_config=options)
        )

    def weight_files(self, model: str, revision: str | None) -> list[Path]:
        if model not in self._files:
            place = model, revision, hub.with_settled_format(self.load_config, model, revision)
            self._files[model] = (
                hub.checkpoint_on_disk(*place) or hub.download_checkpoint(*place)
            ).files
        return self._files[model]

    def load_weights(self, model: nn.Module, model_config: ModelConfig) -> None:
        """Loads the weights, and refuses a missing float head, which vLLM leaves as garbage."""
        check_layers(model, model_config)  # Before the long work, and before vLLM's own refusal.
        if not model_config.quantization:
            _move_to_huge_pages(model)
        for layer in model.modules():
            if isinstance(layer, LinearBase):
                refuse_oversized_floats(layer)
        layers = model.modules() if model_config.runner_type == "generate" else ()
        heads = [
            x.weight.data
            for x in layers
            if isinstance(x, ParallelLMHead) and "weight" in x._parameters
        ]
        for head in heads:
            head[:1, :1] = math.nan
        super().load_weights(model, model_config)
        if any(head[:1, :1].isnan().any() for head in heads):
            raise RefusalError(
                f"{model_config.model} has no tensor for lm_head. If its head is its embedding, "
                "set tie_word_embeddings in config.json, and in its text_config too."
            )

    def get_all_weights(
        self, model_config: ModelConfig, model: nn.Module
    ) -> Iterator[tuple[str, Tensor]]:
        files = self.weight_files(model_config.model, model_config.revision)
        if not is_gguf(files[0]):
            return super().get_all_weights(model_config, model)
        self.counter_before_loading_weights = time.perf_counter()
        return (
            (in_whole_model(name, model_config.hf_config), shard.get_tensor(name))
            for shard in map(open_shard, files)
            for name in shard.headers()
        )

    def _prepare_weights(
        self,
        model_name_or_path: str,
        subfolder: str | None,
        revision: str | None,
        fall_back_to_pt: bool,
        allow_patterns_overrides: list[str] | None,
    ) -> tuple[str, list[str], bool, str]:
        if subfolder or allow_patterns_overrides:  # the model's class names these files itself
            return super()._prepare_weights(
                model_name_or_path, subfolder, revision, fall_back_to_pt, allow_patterns_overrides
            )
        files = self.weight_files(model_name_or_path, revision)
        is_safetensors = files[0].suffix == ".safetensors"
        return str(files[0].parent), list(map(str, files)), is_safetensors, SAFE_WEIGHTS_INDEX_NAME


def _move_to_huge_pages(model: nn.Module) -> None:
    """Gives each large matrix its own huge-page mapping, which is freed if it is replaced."""
    # Experts are stacked anew, and may be more than a process can have mappings.
    experts = {id(each) for name, each in model.named_parameters() if ".experts." in name}
    for each in empty_matrices(model):
        is_large = each.is_cpu and HUGE_PAGE <= each.nbytes == each.untyped_storage().nbytes()
        if is_large and id(each) not in experts:
            each.data = untouched_memory(each.nbytes).view(each.dtype).view(each.shape)
