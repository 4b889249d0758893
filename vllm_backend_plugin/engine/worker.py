"""The worker, around vLLM's own CPU model runner."""

import gc
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch

from vllm_backend_plugin.patches.required.devices import DEVICE_PATCHES

# isort: split
import vllm.v1.worker.cpu.shm  # noqa: F401  (it turns torch's CUDA streams into no-ops)
from vllm.distributed import get_pp_group, get_tp_group
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.logger import init_logger
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes

from vllm_backend_models.layers.registration import register_layers
from vllm_backend_ops.registry import active_device, select_backend
from vllm_backend_plugin.engine.device_runner import DeviceRunner, SpeculatingDeviceRunner
from vllm_backend_plugin.engine.distributed.heartbeat import Heartbeat
from vllm_backend_plugin.engine.runner import HostModelRunner
from vllm_backend_plugin.engine.speculation.runner import SpeculatingRunner
from vllm_backend_plugin.engine.summary import summary
from vllm_backend_plugin.patches import apply_patches
from vllm_backend_plugin.runtime.graph_memory import within_memory
from vllm_backend_plugin.runtime.kv_memory import device_cache_bytes, host_cache_bytes
from vllm_backend_plugin.runtime.process_groups import drop_groups_without_experts
from vllm_backend_plugin.settings import Settings
from vllm_backend_plugin.startup.planning import prepare_weights
from vllm_backend_plugin.startup.prefixes import has_disk_cache
from vllm_backend_plugin.startup.splits import stage_sizes, wasted_nodes
from vllm_backend_plugin.system import host
from vllm_backend_plugin.system.core_sharing import CoreSharing
from vllm_backend_plugin.system.errors import stop_reporting

logger = init_logger(f"vllm.{__name__}")


class HostWorker(Worker):
    heartbeat: Heartbeat | None = None
    cache_bytes = 0  # vLLM asks for none where no layer has a cache.

    def init_device(self) -> None:
        gc.freeze()  # or each of vLLM's collections during loading walks all the imported modules
        self.device = torch.device("cpu")
        self.settings = Settings.parse(self.vllm_config.additional_config)
        prepare_weights(self.vllm_config)  # for a launcher that has made its config by other means
        self._take_cores()
        self._split_layers()
        # vLLM wraps some helpers in torch.compile, and serving must need no compiler.
        torch.compiler.set_stance("force_eager")
        self.backend = backend = select_backend()
        logger.info("Ops:\n%s", backend.table())
        runners: Any = HostModelRunner, SpeculatingRunner
        if not backend.is_on_host:
            runners = DeviceRunner, SpeculatingDeviceRunner
            DEVICE_PATCHES.apply()
            backend.use_device(self.local_index)
            self.device_config.device = active_device()  # vLLM builds each model there.
            backend = replace(backend, new_recorder=within_memory(backend, self.local_index))

        register_layers()
        apply_patches("worker")

        drop_groups_without_experts(self.vllm_config)
        init_worker_distributed_environment(
            self.vllm_config,
            self.rank,
            self.distributed_init_method,
            self.local_rank,
            self.current_platform.dist_backend,
        )
        if self.parallel_config.nnodes_within_dp > 1:
            self.heartbeat = Heartbeat(self.settings.link_timeout_seconds)
        set_random_seed(self.model_config.seed)
        runner = runners[bool(self.speculative_config)]
        self.model_runner = runner(self.vllm_config, self.device, backend)

    def _take_cores(self) -> None:
        ranks, replicas = self.parallel_config.local_world_size, self.settings.local_replicas
        replica = self.parallel_config.data_parallel_rank_local if replicas > 1 else 0
        place = replica * ranks + self.local_rank, replicas * ranks
        (self.local_index, self.local_workers), self.threads = place, host.thread_count(*place)
        if place[0] == 0 and (waste := wasted_nodes(self.model_config, self.local_workers)):
            logger.warning("%s", waste)
        if self.local_workers > 1:
            cores = host.worker_cores(*place)
            host.bind(cores)
            logger.info("This worker runs on CPUs %s.", sorted(frozenset().union(*cores)))
        torch.set_num_threads(self.threads)
        is_fixed = self.threads == 1 or host.chosen_thread_count()
        self._sharing_cores: Any = nullcontext if is_fixed else CoreSharing(self.threads).step

    def _split_layers(self) -> None:
        stages = self.parallel_config.pipeline_parallel_size
        if stages > 1 and (sizes := stage_sizes(self.model_config, stages)):
            split = os.environ.setdefault("VLLM_PP_LAYER_PARTITION", ",".join(map(str, sizes)))
            logger.info("The stages have %s layers (VLLM_PP_LAYER_PARTITION).", split)

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        super().load_model(load_dummy_weights=load_dummy_weights)
        torch.set_num_threads(self.threads)  # vLLM leaves one, which suits a GPU

    def execute_model(self, scheduler_output: Any) -> Any:
        with self._exit_on_error(), self._sharing_cores():
            if orders := scheduler_output.kv_connector_metadata:
                get_kv_transfer_group().before_step(orders)
            output = super().execute_model(scheduler_output)
            # With no grammar to wait for, ranks need no second message from the engine.
            ranks_alone = get_tp_group().world_size > 1 == get_pp_group().world_size
            has_grammar = scheduler_output.has_structured_output_requests
            if output is None and ranks_alone and not has_grammar:
                return super().sample_tokens(None)
            return output

    def sample_tokens(self, grammar_output: Any) -> Any:
        with self._exit_on_error(), self._sharing_cores():
            return super().sample_tokens(grammar_output)

    @contextmanager
    def _exit_on_error(self) -> Iterator[None]:
        """Exits the process on an error, unless this is the worker whose output vLLM reads.

        Any other would go on unnoticed, and pair with the wrong batch.
        """
        try:
            yield
        except Exception:
            if get_pp_group().is_last_rank and get_tp_group().is_first_rank:
                raise
            logger.exception("Stopping, because this worker has failed in a step.")
            os._exit(1)

    def synchronize_device(self) -> None:
        """Waits by a copy, which any device has. Not all have `torch.accelerator.synchronize`."""
        torch.zeros(1, device=active_device()).cpu()

    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager[None]:
        return nullcontext()

    def determine_available_memory(self) -> int:
        if self.backend.is_on_host:
            self.cache_bytes = host_cache_bytes(self.cache_config, self.local_workers)
        else:
            self.backend.release_unused_memory()  # Loading has freed the unpacked weights.
            memory = self.backend.memory(self.local_index)
            self.cache_bytes = device_cache_bytes(self.cache_config, memory)
        return self.model_runner.own_share(self.cache_bytes)

    def compile_or_warm_up_model(self) -> CompilationTimes:
        self.model_runner.warm_up()
        if has_disk_cache(self.vllm_config):
            get_kv_transfer_group().expect_last_prefix()
        facts = self.backend, self.model_runner.is_fused, self.threads, self.cache_bytes
        logger.info("%s", summary(self.vllm_config, *facts))
        set_random_seed(self.model_config.seed, self.parallel_config.data_parallel_index)
        stop_reporting()  # A later error is no refusal of the start.
        return CompilationTimes(language_model=0.0, encoder=0.0)

    def shutdown(self) -> None:
        if self.heartbeat is not None:
            self.heartbeat.stop()
        super().shutdown()
