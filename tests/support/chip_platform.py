"""Another vendor's vLLM platform, with a worker and an attention that borrow nothing of ours.

It computes on the CPU, one request at a time, and always takes the likeliest token.
"""

from vllm.platforms.interface import Platform, PlatformEnum


class ChipPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dist_backend, simple_compile_backend = "gloo", "eager"

    @classmethod
    def check_and_update_config(cls, vllm_config):
        from vllm.config import CompilationMode

        vllm_config.parallel_config.worker_cls = "support.chip_worker.ChipWorker"
        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.scheduler_config.async_scheduling = False

    @classmethod
    def get_attn_backend_cls(cls, *_, **__):
        return "support.chip_worker.ChipAttentionBackend"

    @classmethod
    def support_hybrid_kv_cache(cls):
        return True

    @classmethod
    def is_pin_memory_available(cls):
        return False

    @classmethod
    def import_kernels(cls):
        pass
