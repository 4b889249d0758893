"""Changes how vLLM gets from its arguments to a config that it will serve."""

import gc
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs

from vllm_backend_plugin.patching import Method, PatchSet
from vllm_backend_plugin.startup.arguments import checked_config
from vllm_backend_plugin.startup.planning import prepare_weights
from vllm_backend_plugin.startup.process import is_vllm_serve
from vllm_backend_plugin.startup.speculation import draft_config, has_draft_model
from vllm_backend_plugin.weights.sources import files

ARGUMENT_PATCHES = PatchSet(
    "vLLM's hooks neither see the arguments as the user gave them, nor know when a config is about "
    "to be served."
)


@ARGUMENT_PATCHES.replaces(f"{EngineArgs.__module__}.EngineArgs.create_engine_config")
def _create_config_to_serve(
    self: EngineArgs, usage_context: Any = None, headless: bool = False
) -> VllmConfig:
    config = checked_config(self, usage_context, headless)
    model, parallel = config.model_config, config.parallel_config
    if self.renderer_num_workers is None:  # Each costs the start a copy of the tokenizer.
        model.renderer_num_workers = min(model.renderer_num_workers, len(os.sched_getaffinity(0)))
    only_an_api_server = parallel._api_process_count > 1 and parallel._api_process_rank >= 0
    # Every launcher names its context. A conversion must not wait for the workers' timeouts.
    if (usage_context is not None or config.quant_config) and not only_an_api_server:
        drafts = [draft_config(config)] if has_draft_model(config) else []
        for each in (config, *drafts):
            prepare_weights(each)
    if is_vllm_serve():
        gc.freeze()  # or a collection would copy the pages that it shares with its forked engine
    return config


INSPECTION_PATCHES = PatchSet(
    "vLLM inspects a new architecture in another process, which takes as long as importing vLLM, "
    "only to keep CUDA out of this one."
)


@INSPECTION_PATCHES.replaces("vllm.model_executor.models.registry._run_in_subprocess")
def _run_here(fn: Method) -> Any:
    return fn()


HEADER_PATCHES = PatchSet(
    "vLLM tells a checkpoint's dtype, and whether its head is tied, from every safetensors file in "
    "the folder."
)


@HEADER_PATCHES.replaces("vllm.transformers_utils.config._read_safetensors_metadata_in_dir")
def _read_checkpoint_headers(local_dir: Path) -> dict[str, Any]:
    # A config needs no weights, and `sharded_state` repeats each name. The verdict judges both.
    with suppress(files.MissingWeightsError, files.RepeatedTensorError):
        return files.find_checkpoint(local_dir, "safetensors").headers
    return {}
