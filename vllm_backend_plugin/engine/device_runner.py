"""The model runners for a device with its own memory.

vLLM's runner stays on the host, with its tables and its sampler. The weights, caches and states lie
on the device, so its ways of copying and clearing blocks are replaced.
"""

from typing import Any

from torch import Tensor
from vllm.v1.worker.cpu.model_states.mamba_hybrid import MambaHybridModelState

from vllm_backend_ops.registry import active_device
from vllm_backend_plugin.engine.runner import HostModelRunner
from vllm_backend_plugin.engine.speculation.runner import SpeculatingRunner
from vllm_backend_plugin.runtime.crossings import as_the_device, patch_crossings, wrap
from vllm_backend_plugin.runtime.sampler import Head


class DeviceRunner(HostModelRunner):
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        self._own_head: Any = getattr(self.model, "compute_logits", None)
        self._patches += patch_crossings(self)
        if isinstance(self.model_state, MambaHybridModelState) and self.model_state.prefix_caching:
            self._patches += (wrap(self.model_state, "preprocess_state", self._carry_states),)

    def _head_for_steps(self, states: Tensor) -> Head:
        return self._own_head

    def load_lora_model(self, model: Any, config: Any, *_: Any, **kwargs: Any) -> Any:
        return super().load_lora_model(model, config, active_device(), **kwargs)

    def _init_kv_zero_meta(self) -> None:
        with as_the_device(self):  # It passes over the caches that lie elsewhere.
            super()._init_kv_zero_meta()

    def update_requests(self, scheduler_output: Any) -> None:
        super().update_requests(scheduler_output)
        for source, destination in scheduler_output.kv_cache_block_copies or ():
            for group in self.kv_cache_config.kv_cache_groups:
                self._copy_block(group, source, destination)

    def _carry_states(self, _: Any, batch: Any, tables: Any, config: Any, computed: Tensor) -> None:
        """Moves each recurrent state on to the block of the step's last token."""
        columns, rows = self.model_state._mamba_state_idx.numpy(), batch.idx_mapping_np
        before = columns[rows]
        columns[rows] = (batch.seq_lens.numpy() - 1) // self.cache_config.mamba_block_size
        for index in ((before >= 0) & (before != columns[rows])).nonzero()[0]:
            for group, table in zip(config.kv_cache_groups, tables, strict=True):
                if isinstance(self._layers[group.layer_names[0]].kv_cache, tuple | list):
                    self._copy_block(
                        group, *table[index, [before[index], columns[rows[index]]]].tolist()
                    )

    def _copy_block(self, group: Any, source: int, destination: int) -> None:
        for name in group.layer_names:
            cache = self._layers[name].kv_cache
            for tensor in [cache] if isinstance(cache, Tensor) else cache:
                blocks = tensor.unflatten(0, (self.kv_cache_config.num_blocks, -1))
                blocks[destination] = blocks[source]

    @property
    def _layers(self) -> dict[str, Any]:
        return self.compilation_config.static_forward_context

    def shutdown(self) -> None:
        self._own_head = None  # It holds the weights.
        super().shutdown()


class SpeculatingDeviceRunner(SpeculatingRunner, DeviceRunner):
    pass
