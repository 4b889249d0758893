"""Another vendor's vLLM platform, as far as a machine with only a CPU can have one.

It borrows our worker's plumbing, but is not our platform, patches no model, and has an attention
that knows nothing of our fused rotary.
"""

from vllm.platforms.interface import Platform

from vllm_backend_plugin.engine.platform import HostPlatform

_BORROWED = (
    "_enum device_name device_type dist_backend simple_compile_backend get_attn_backend_cls "
    "get_device_communicator_cls get_current_memory_usage uses_standalone_cpu_model_runner "
    "support_hybrid_kv_cache is_pin_memory_available import_kernels set_device manual_seed_all "
    "num_compute_units"
)


def _configure(cls, vllm_config):
    from vllm_backend_models.mixers.attention import Scoring
    from vllm_backend_plugin.engine import runner, worker
    from vllm_backend_plugin.patches.required.start_up import INSPECTION_PATCHES
    from vllm_backend_plugin.runtime import attention

    class OwnScoring:
        def __init__(self, *settings):
            self.attend, self.sinks = Scoring(*settings).attend, None

    INSPECTION_PATCHES.apply()
    vllm_config.parallel_config.worker_cls = f"{worker.__name__}.HostWorker"
    runner.install = worker.prepare_weights = lambda *_: ()
    attention.Scoring = OwnScoring


ChipPlatform = type(
    "ChipPlatform",
    (Platform,),
    {name: vars(HostPlatform)[name] for name in _BORROWED.split()}
    | {"check_and_update_config": classmethod(_configure)},
)
