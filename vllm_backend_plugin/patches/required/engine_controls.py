"""Refuses to drop, replace or resize what the engine holds, before it has paused for that."""

from typing import Any, NoReturn

from vllm.exceptions import VLLMValidationError

from vllm_backend_plugin.patching import Method, PatchSet

CONTROL_PATCHES = PatchSet(
    "vLLM's sleep, weight updates and scaling need GPUs, and can fail after the engine has paused."
)
_OFFLINE = "vllm.v1.engine.llm_engine.LLMEngine"
_SERVED = "vllm.v1.engine.async_llm.AsyncLLM"

_MEMORY_METHODS = ("sleep", "wake_up", "discard")
_WEIGHT_METHODS = (
    "reset_weights",
    "init_weight_transfer_engine",
    "start_weight_update",
    "start_draft_weight_update",
    "update_weights",
    "finish_weight_update",
    "shutdown_weight_transfer_engine",
)


def _refuse_to_release(action: str) -> NoReturn:
    raise VLLMValidationError(
        f"vllm-backend-plugin does not support {action}: its weights and cache are in host memory, "
        "and stay there. Sleep at level 0 to pause the engine, or stop it to free its memory."
    )


@CONTROL_PATCHES.wraps(f"{_OFFLINE}.sleep")
@CONTROL_PATCHES.wraps(f"{_SERVED}.sleep")
def _check_sleep_level(
    original: Method, self: Any, level: int = 1, *args: Any, **kwargs: Any
) -> Any:
    if level > 0:
        _refuse_to_release(f"sleep at level {level}")
    return original(self, level, *args, **kwargs)


@CONTROL_PATCHES.wraps(f"{_OFFLINE}.release_kv_cache_memory")
@CONTROL_PATCHES.wraps(f"{_SERVED}.release_kv_cache_memory")
def _refuse_cache_release(original: Method, self: Any, reset_connector: bool = True) -> None:
    _refuse_to_release("release_kv_cache_memory")


@CONTROL_PATCHES.wraps(f"{_OFFLINE}.collective_rpc")
@CONTROL_PATCHES.wraps(f"{_SERVED}.collective_rpc")
def _check_worker_call(original: Method, self: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
    if method in _MEMORY_METHODS:
        _refuse_to_release(f"a worker's {method}")
    if method in _WEIGHT_METHODS:
        raise VLLMValidationError(
            f"vllm-backend-plugin does not support {method}: it folds and packs weights as it "
            "loads them. Start the engine again with the new ones."
        )
    return original(self, method, *args, **kwargs)


@CONTROL_PATCHES.wraps(f"{_SERVED}.scale_elastic_ep")
def _refuse_scaling(
    original: Method, self: Any, new_data_parallel_size: int, *_: Any, **__: Any
) -> None:
    # The route makes a 400 only of this kind of error.
    raise ValueError(
        "vllm-backend-plugin does not support scale_elastic_ep. Start the server again with "
        f"--data-parallel-size {new_data_parallel_size}."
    )
