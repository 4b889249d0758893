"""Tells from a checkpoint's headers whether the model fits in host or device memory."""

import math
import os
import shutil
from dataclasses import dataclass

from vllm.config import VllmConfig

from vllm_backend_errors import RefusalError
from vllm_backend_models.families import find_family
from vllm_backend_ops.contracts.int8_cache import SCALE_BYTES
from vllm_backend_ops.registry import Backend, load_backend
from vllm_backend_plugin.conversion.recipe import Recipe
from vllm_backend_plugin.runtime.kv_memory import DEFAULT_LIMIT, DEVICE_SHARE, GIB, UNTOLD_DEFAULT
from vllm_backend_plugin.settings import Settings
from vllm_backend_plugin.startup.scheduling import recurrent_layers
from vllm_backend_plugin.startup.schemes import weight_bits
from vllm_backend_plugin.system import host
from vllm_backend_plugin.system.sizes import in_gib
from vllm_backend_plugin.weights.sizes import converted_bytes, loaded_bytes
from vllm_backend_plugin.weights.sources.files import Headers

# What these take beside the weights, and beside what the process that asks holds already.
_WORKER_BYTES, _CONVERSION_BYTES, _NEW_PROCESS_BYTES = GIB // 4, GIB // 2, GIB // 2
_QUEUE_BYTES = 240 << 20  # of the largest queue that vLLM makes between workers
_CHECK = "VBP_CHECK_MEMORY"  # Headers also count tensors that the model may never load.


@dataclass(frozen=True)
class MemoryPlan:
    free_bytes: int
    """What is free where the model is served: on the host, or on the workers' devices."""
    free_host_bytes: int
    is_on_host: bool
    weight_bytes: int
    """The size of the weights that this host's workers serve from."""
    serving_bytes: int
    converting_bytes: int
    cache_tokens: int
    """How many tokens a KV cache of the default size would hold."""
    quantized: bool

    def require_room(self) -> None:
        if os.environ.get(_CHECK) == "0":
            return
        anyway = f"{_CHECK}=0 tries anyway."
        if self.serving_bytes > self.free_bytes:
            smaller = "a smaller model" if self.quantized else "a smaller or an int8 checkpoint"
            memory, more = "memory", "Give the server more memory"
            if not self.is_on_host:
                memory, more = "device memory", "Spread it over more devices"
            raise RefusalError(
                f"Serving needs {in_gib(self.serving_bytes)} of {memory}, of which the weights "
                f"take {in_gib(self.weight_bytes)}, {_free(self.free_bytes)}. {more}, or serve "
                f"{smaller}. {anyway}"
            )
        if self.converting_bytes > self.free_host_bytes:
            raise RefusalError(
                f"Quantizing needs {in_gib(self.converting_bytes)} of memory for its largest "
                f"layer, {_free(self.free_host_bytes)}. Run `vllm-backend quantize` on a larger "
                f"host, and serve its result. {anyway}"
            )


def _free(size: int) -> str:
    return f"and {in_gib(max(size, 0))} is free"


def plan_memory(
    config: VllmConfig, headers: Headers, in_int8: bool, converts: bool, converts_here: bool
) -> MemoryPlan:
    """Estimates the memory to serve the model, and to convert it.

    `in_int8` says that a conversion's result is served, and `converts` that it is yet to run.
    """
    model, parallel = config.model_config, config.parallel_config
    replicas = Settings.parse(config.additional_config).local_replicas
    workers, quantized = parallel.local_world_size * replicas, config.quant_config is not None
    bits, backend = weight_bits(config), load_backend()
    weights = (converted_bytes if in_int8 else loaded_bytes)(model, headers, bits)
    # The replicas on one NUMA node map one copy of quantized weights.
    nodes = -(-host.node_count() // parallel.local_world_size)
    copies = min(replicas, nodes) if quantized and backend.is_on_host else replicas
    weights = weights * copies * parallel.local_world_size // parallel.world_size
    serving, free_on_host = weights + workers * _WORKER_BYTES, host.free_memory(1)
    free, cache = free_on_host, min(workers * DEFAULT_LIMIT, (free_on_host - serving) // 2)
    if not backend.is_on_host:
        free, cache = _room_on_devices(backend, workers, weights, serving)
    converting = _layer_bytes(headers, bits) + _CONVERSION_BYTES
    converting += 0 if converts_here else _NEW_PROCESS_BYTES
    return MemoryPlan(
        free_bytes=free,
        free_host_bytes=free_on_host,
        is_on_host=backend.is_on_host,
        weight_bytes=weights,
        serving_bytes=0 if converts_here else serving,
        converting_bytes=converting if converts else 0,
        cache_tokens=max(cache, 0) // max(_token_bytes(config), 1),
        quantized=quantized,
    )


def _room_on_devices(backend: Backend, workers: int, weights: int, needed: int) -> tuple[int, int]:
    """Returns the free bytes and the default cache's. Memory that is not told is taken to do."""
    memories = [*filter(None, map(backend.memory, range(workers)))]
    if not memories:
        return needed, workers * UNTOLD_DEFAULT
    free = workers * min(each.free for each in memories)
    return free, int(DEVICE_SHARE * (free - weights))


def _token_bytes(config: VllmConfig) -> int:
    """Returns what a token takes in the KV cache. A recurrent layer's state is the request's."""
    model = config.model_config
    family, total = find_family(model.hf_config), model.get_total_num_hidden_layers()
    if family:
        total = getattr(model.hf_text_config, family.layer_count, total)
    layers = max(total - len(recurrent_layers(model)), 1)
    size = model.get_head_size()
    if model.use_mla:  # Each rank holds the whole of a token's one row.
        return layers * size * model.dtype.itemsize * config.parallel_config.tensor_parallel_size
    in_int8 = config.cache_config.cache_dtype == "int8_per_token_head"
    per_head = 2 * size + SCALE_BYTES if in_int8 else 2 * size * model.dtype.itemsize
    return layers * model.get_total_num_kv_heads() * per_head


def free_shared_memory() -> int:
    return shutil.disk_usage("/dev/shm").free if os.access("/dev/shm", os.W_OK) else 0


def require_shared_memory(workers: int) -> None:
    if workers > 1 and (free := free_shared_memory()) < _QUEUE_BYTES:
        raise RefusalError(
            f"Several workers need {in_gib(_QUEUE_BYTES)} in /dev/shm, which has {in_gib(free)} "
            "free. Enlarge it, as with docker's --shm-size 1g."
        )


def _layer_bytes(headers: Headers, bits: int) -> int:
    """Returns a conversion's peak memory for one layer, which is all that it holds at a time."""
    shapes = [each["shape"] for each in headers.values() if len(each["shape"]) == 2] or [[0, 0]]
    # A layer is packed and written as a copy or two. Feedback adds the inputs, their second
    # moments and the factor of those, in float32.
    widest = min(max(inputs for _, inputs in shapes), 2 * Recipe.calibration_tokens)
    feedback = 8 * widest * (widest + Recipe.calibration_tokens) if bits == 4 else 0
    return max(2 * max(map(math.prod, shapes)), feedback)
