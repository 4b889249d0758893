"""Puts a model that another platform has loaded on the fused decoder."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import ModelConfig, VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from vllm_backend_errors import RefusalError
from vllm_backend_models.batch import Batch
from vllm_backend_models.building.spec_model import SpecModel
from vllm_backend_models.fused import FusedDecoder
from vllm_backend_models.layers.registration import register_guest_layers
from vllm_backend_ops.registry import requested_backend, select_backend
from vllm_backend_plugin.patches.required.experts import EXPERT_PATCHES
from vllm_backend_plugin.patching import Method, PatchSet
from vllm_backend_plugin.runtime.install import install
from vllm_backend_plugin.settings import Settings
from vllm_backend_plugin.startup.scheduling import keep_states_in_float32, needs_whole_prompts
from vllm_backend_plugin.weights.schemes.config import METHOD

logger = init_logger(f"vllm.{__name__}")

GUEST_PATCHES = PatchSet(
    "Another platform has no hook for its config, or for a model that it has loaded.", None
)
_load_model = BaseModelLoader.load_model


@GUEST_PATCHES.replaces(f"{BaseModelLoader.__module__}.BaseModelLoader.load_model")
def _load_and_patch(
    self: Any, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = ""
) -> nn.Module:
    if model_config.quantization == METHOD and not model_config.enforce_eager:
        raise RefusalError("On this platform, SmoothQuant needs --enforce-eager.")
    settings = Settings.among_others(vllm_config.additional_config)
    obeyed = {"mlp_chunk_tokens"} if settings.speculation else {"mlp_chunk_tokens", "speculation"}
    if unused := settings.model_fields_set - obeyed:
        raise RefusalError(
            f"On this platform, {' and '.join(sorted(unused))} would do nothing. Leave that out "
            "of --additional-config."
        )
    if _takes_our_layers(model_config):
        register_guest_layers()
        EXPERT_PATCHES.apply()
    model = _load_model(self, vllm_config, model_config, prefix)
    if model_config is not vllm_config.model_config:  # it is a draft model's
        return model
    if isinstance(model, SpecModel) or requested_backend() != "auto":
        _require_supported(vllm_config)
        logger.info("Ops:\n%s", select_backend().table())
        run = partial(_run_step, model_config.dtype)
        if install(model, vllm_config, settings.mlp_chunk_tokens, run):
            logger.info("%s runs on the fused decoder.", model_config.architectures[0])
    elif "mlp_chunk_tokens" in settings.model_fields_set:
        raise RefusalError(
            "mlp_chunk_tokens needs the fused decoder, and on this platform the model keeps "
            "vLLM's forward. Name a backend in VBP_BACKEND, or leave the option out."
        )
    return model


@GUEST_PATCHES.wraps("vllm.config.VllmConfig.try_verify_and_update_config")
def _size_our_states(original: Method, self: VllmConfig) -> None:
    original(self)
    if self.model_config and _takes_our_layers(self.model_config):
        keep_states_in_float32(self)


def _takes_our_layers(model: ModelConfig) -> bool:
    """The platform's other formats stay with its own experts and recurrences."""
    return requested_backend() != "auto" and model.quantization in (None, METHOD)


def _require_supported(config: VllmConfig) -> None:
    faults = {
        "needs --enforce-eager": not config.model_config.enforce_eager,
        "does not take --enable-lora": config.lora_config,
        "does not take --speculative-config": config.speculative_config,
        "does not take --pipeline-parallel-size": config.parallel_config.pipeline_parallel_size > 1,
        "cannot serve this family; set VBP_BACKEND=cpu": needs_whole_prompts(config.model_config),
    }
    if found := [fault for fault, present in faults.items() if present]:
        raise RefusalError(f"On this platform, the fused decoder {', and '.join(found)}.")


def _run_step(dtype: torch.dtype, decoder: FusedDecoder, batch: Batch) -> Tensor:
    """Runs the decoder, and converts its output to the dtype that the platform's head takes."""
    hidden_states: Any = decoder(decoder.prepare(batch))
    return hidden_states.to(dtype)
