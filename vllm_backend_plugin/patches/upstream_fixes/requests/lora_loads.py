"""Loads a request's LoRA adapter before it is scheduled, and ties cached prefixes to that load."""

from contextlib import suppress
from copy import copy
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from vllm_backend_errors import RefusalError
from vllm_backend_plugin.patching import Method, PatchSet

LORA_PATCHES = PatchSet(
    "vLLM keys cached prefixes by an adapter's name and path, not by its weights, and an adapter "
    "that fails to load during a step ends the engine."
)
_ENGINE = "vllm.v1.engine.core.EngineCore"


class _Load(NamedTuple):
    number: int
    files: frozenset[tuple[str, int, int]]


_numbers = count()
# For each engine, the latest load of each adapter id.
_loads: WeakKeyDictionary[Any, dict[int, _Load]] = WeakKeyDictionary()


def _files(adapter: Any) -> frozenset[tuple[str, int, int]]:
    """The name, size and time of each of the adapter's files. An adapter on the Hub has none."""
    with suppress(OSError):
        place = Path(adapter.lora_path).expanduser()
        paths = [place] if place.is_file() else place.glob("adapter_*")
        statuses = ((path.name, path.stat()) for path in paths)
        return frozenset((name, each.st_size, each.st_ctime_ns) for name, each in statuses)
    return frozenset()


def _try_loading(worker: Any, lora_request: Any) -> bool | str:
    """Loads an adapter, and returns any error as text. Raising would leave replies unread."""
    try:
        return worker.add_lora(lora_request)
    except Exception as error:
        return str(error)


def _fail_requests_of_lost_loads(engine: Any) -> None:
    """Fails the requests whose adapter was evicted, and whose files have changed or gone since."""
    if not (loads := _loads.get(engine)):
        return
    requests = [each for each in engine.scheduler.requests.values() if each.lora_request]
    adapters = {each.lora_request.lora_int_id: each.lora_request for each in requests}
    changed = {id_ for id_ in adapters.keys() & loads if loads[id_].files != _files(adapters[id_])}
    lost = changed and changed - engine.list_loras()
    for request in requests:
        if (adapter := request.lora_request).lora_int_id in lost:
            message = (
                f"The files of the LoRA adapter {adapter.lora_name!r} changed during this request. "
                "Send it again."
            )
            engine.scheduler.fail_request(request.request_id, message)


@LORA_PATCHES.wraps(f"{_ENGINE}.step")
@LORA_PATCHES.wraps(f"{_ENGINE}.step_with_batch_queue")
def _check_loads(original: Method, self: Any) -> Any:
    _fail_requests_of_lost_loads(self)
    return original(self)


@LORA_PATCHES.wraps("vllm.lora.worker_manager.LRUCacheWorkerLoRAManager._apply_adapters")
def _use_held_adapters_first(original: Method, self: Any, lora_requests: Any) -> None:
    """Activates loaded adapters first, so that none is evicted and then read again unchecked."""
    held = self.list_adapters()
    original(self, sorted(filter(None, lora_requests), key=lambda x: x.lora_int_id not in held))


@LORA_PATCHES.wraps(f"{_ENGINE}.add_lora")
def _record_load(original: Method, self: Any, lora_request: Any) -> bool:
    _fail_requests_of_lost_loads(self)  # or they would go on with this load
    adapter_id, files = lora_request.lora_int_id, _files(lora_request)
    loads, held = _loads.setdefault(self, {}), adapter_id in self.list_loras()
    replies = self.collective_rpc(_try_loading, args=(lora_request,))
    if errors := [reply for reply in replies if isinstance(reply, str)]:
        if not held:  # Workers keep an adapter that they could read but not apply.
            self.remove_lora(adapter_id)
        raise RefusalError(errors[0])
    if lora_request.load_inplace or not held or adapter_id not in loads:
        loads[adapter_id] = _Load(next(_numbers), files)
    return all(replies)


@LORA_PATCHES.wraps(f"{_ENGINE}.remove_lora")
def _forget_load(original: Method, self: Any, lora_id: int) -> bool:
    _loads.get(self, {}).pop(lora_id, None)
    return original(self, lora_id)


@LORA_PATCHES.wraps(f"{_ENGINE}.add_request")
def _load_before_scheduling(
    original: Method, self: Any, request: Any, request_wave: int = 0
) -> None:
    if (adapter := request.lora_request) is None:
        original(self, request, request_wave)
        return
    load = _loads.get(self, {}).get(adapter.lora_int_id)
    try:
        # If workers have evicted the adapter, they will read whatever its files hold now.
        if load is None or adapter.load_inplace or load.files != _files(adapter):
            self.add_lora(adapter)
    except Exception as error:
        original(self, request, request_wave)
        message = f"The LoRA adapter {adapter.lora_name!r} cannot be loaded: {error}"
        self.scheduler.fail_request(request.request_id, message)
        return
    request.lora_request = copy(adapter)
    request.lora_request.load_inplace = False  # Or workers would read it again at every step.
    load = _loads[self][adapter.lora_int_id]
    if load.files:  # The disk cache needs a name that holds in other processes too.
        request.lasting_salt = request.cache_salt, adapter.lora_path, sorted(load.files)
    request.cache_salt = repr((request.cache_salt, load.number))
    request.block_hashes.clear()
    request.update_block_hashes()
    original(self, request, request_wave)
