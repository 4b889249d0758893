"""Our vLLM platform. To vLLM it is a CPU, whichever device the backend computes on.

vLLM imports this module before its own configuration and layers, so those imports wait.
"""

from typing import TYPE_CHECKING, Any

import torch
from vllm.platforms.interface import Platform, PlatformEnum

from vllm_backend_errors import RefusalError
from vllm_backend_plugin.patches.required.imports import IMPORT_PATCHES
from vllm_backend_plugin.startup.process import is_vllm_serve, set_process_defaults
from vllm_backend_plugin.startup.terminal import drop_irrelevant_messages

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.attention.selector import AttentionSelectorConfig

_SCHEDULER = "vllm_backend_plugin.engine.scheduler.new_scheduler"


class HostPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = "cpu"
    device_type = "cpu"
    dispatch_key = "CompositeExplicitAutograd"  # so that vLLM's own ops take any device's tensors
    dist_backend = "gloo"
    simple_compile_backend = "eager"

    def __init__(self) -> None:
        """Sets up the process. vLLM calls this as soon as it has chosen the platform."""
        super().__init__()
        set_process_defaults()
        drop_irrelevant_messages()
        if is_vllm_serve():
            IMPORT_PATCHES.apply()

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        """Makes a server's replies report `cached_tokens`."""
        if parser and parser.get_default("enable_prompt_tokens_details") is not None:
            parser.set_defaults(enable_prompt_tokens_details=True)

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        """Checks the user's options and sets ours, before vLLM fills in its own defaults."""
        from vllm.config import CompilationMode, CUDAGraphMode

        from vllm_backend_plugin.settings import Settings
        from vllm_backend_plugin.startup.devices import require_devices
        from vllm_backend_plugin.startup.invariance import require_invariance
        from vllm_backend_plugin.startup.schemes import adopt_unseen_settings
        from vllm_backend_plugin.startup.support import check_supported
        from vllm_backend_plugin.system import host

        if vllm_config.model_config is not None:
            require_devices(vllm_config.parallel_config)
            host.thread_count()
            Settings.parse(vllm_config.additional_config)
            adopt_unseen_settings(vllm_config)
            check_supported(vllm_config)
            require_invariance(vllm_config.model_config)
        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.compilation_config.cudagraph_mode = CUDAGraphMode.NONE
        vllm_config.attention_config.backend = None  # vLLM picks one of its own for some models
        # The device is the scheduler's own cores, so there is nothing to overlap with.
        vllm_config.scheduler_config.async_scheduling = False

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        from vllm_backend_plugin.startup.prefixes import reuse_prefixes_finely
        from vllm_backend_plugin.startup.scheduling import (
            cross_attention_tokens,
            keep_states_in_float32,
            needs_whole_images,
        )
        from vllm_backend_plugin.startup.suppressed_tokens import suppressed_tokens

        parallel, scheduler = vllm_config.parallel_config, vllm_config.scheduler_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "vllm_backend_plugin.engine.worker.HostWorker"
        if scheduler.scheduler_cls != _SCHEDULER:
            scheduler.chosen_scheduler_cls = scheduler.scheduler_cls
            scheduler.scheduler_cls = _SCHEDULER
        if parallel.data_parallel_size_local > 1:  # vLLM tells each replica that it is alone
            replicas = {"local_replicas": parallel.data_parallel_size_local}
            vllm_config.additional_config = vllm_config.additional_config | replicas
        if (model_config := vllm_config.model_config) is not None:
            if model_config.original_max_model_len is None:
                model_config.original_max_model_len = -1  # vLLM's word for "as much as fits"
            if kept := cross_attention_tokens(model_config):  # or vLLM reserves a whole step's
                scheduler.max_num_encoder_input_tokens = kept
            if model_config.masked_token_ids is None:
                model_config.masked_token_ids = suppressed_tokens(model_config)
            if needs_whole_images(model_config):
                scheduler.disable_chunked_mm_input = True
            keep_states_in_float32(vllm_config)
            reuse_prefixes_finely(vllm_config)

    @classmethod
    def _align_hybrid_block_size(cls, vllm_config: "VllmConfig", backend_cls: Any) -> None:
        from vllm_backend_models.mixers.state import without_speculation

        super()._align_hybrid_block_size(without_speculation(vllm_config), backend_cls)

    @classmethod
    def verify_quantization(cls, quant: str) -> None:
        from vllm_backend_plugin.weights.schemes import config, detection

        if quant not in (*config.METHODS, *detection.FLAGS_FOR_STORED):
            raise config.UnsupportedSchemeError(f"{quant} quantization")

    @classmethod
    def get_attn_backend_cls(
        cls,
        selected_backend: Any,
        attn_selector_config: "AttentionSelectorConfig",
        num_heads: int | None = None,
    ) -> str:
        from vllm_backend_plugin.runtime.attention import PagedAttentionBackend

        needs = attn_selector_config._asdict()
        if faults := PagedAttentionBackend.validate_configuration(device_capability=None, **needs):
            raise RefusalError(
                f"vllm-backend-plugin cannot serve this model's attention: {'; '.join(faults)}. "
                "Serve a model from docs/models.md."
            )
        return ".".join(PagedAttentionBackend.full_cls_name())

    @classmethod
    def validate_request(cls, processed_inputs: Any, params: Any) -> None:
        from vllm_backend_plugin.runtime.requests import check_parameters

        check_parameters(processed_inputs, params)

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return "vllm_backend_plugin.runtime.lora.LoraKernels"

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "vllm_backend_plugin.engine.distributed.communicator.OrderedCommunicator"

    @classmethod
    def current_device(cls) -> torch.device:
        """Tells the few layers that ask where their weights belong."""
        from vllm_backend_ops.registry import active_device

        return active_device()

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return cls.device_name

    @classmethod
    def get_current_memory_usage(cls, device: Any = None) -> float:
        from vllm_backend_plugin.system import host

        return host.used_memory()

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        return torch.get_num_threads()

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return True

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def import_kernels(cls) -> None:
        """Imports nothing, since the wheel's own kernels are for CUDA."""

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        """Does nothing, since there is only one device."""

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        """Does nothing, since vLLM has already seeded torch's CPU generator."""
