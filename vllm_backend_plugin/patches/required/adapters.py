"""Loads LoRA adapters from GGUF, and tells plainly why an adapter keeps a server from starting."""

from copy import copy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from vllm_backend_errors import RefusalError
from vllm_backend_models.gguf.naming import is_gguf
from vllm_backend_plugin.patching import Method, PatchSet
from vllm_backend_plugin.runtime.lora import decoder_path

GGUF_ADAPTER_PATCHES = PatchSet("vLLM reads an adapter only from a folder of PEFT's.", "worker")


@GGUF_ADAPTER_PATCHES.wraps("vllm.lora.worker_manager.LRUCacheWorkerLoRAManager.add_adapter")
def _add_from_gguf(original: Method, self: Any, lora_request: Any) -> bool:
    is_held = lora_request.lora_int_id in self.list_adapters() and not lora_request.load_inplace
    if is_held or not is_gguf(path := Path(lora_request.lora_path).expanduser()):
        return original(self, lora_request)
    # The gguf package takes a while to import, which other starts should not pay for.
    from vllm_backend_models.gguf.model import open_model
    from vllm_backend_plugin.weights.sources.gguf.adapters import write_as_peft

    model, converted = self._adapter_manager.model, copy(lora_request)
    with TemporaryDirectory() as converted.lora_path:
        base, folder = model.config.get_text_config(), Path(converted.lora_path)
        write_as_peft(open_model(path), base, folder, decoder_path(model))
        return original(self, converted)


STATIC_ADAPTER_PATCHES = PatchSet(
    "vLLM ends with a traceback if an adapter in --lora-modules cannot be loaded."
)


@STATIC_ADAPTER_PATCHES.wraps(
    "vllm.entrypoints.openai.models.serving.OpenAIServingModels.init_static_loras"
)
async def _refuse_plainly(original: Method, self: Any) -> None:
    try:
        await original(self)
    except ValueError as error:
        cause = str(error).removeprefix("Call to add_lora method failed: ")
        modules = self.static_lora_modules  # If all their names are loaded, one is given twice.
        failed = next((x for x in modules if x.name not in self.lora_requests), modules[-1])
        cause = cause.replace("<path>", failed.path, 1)  # vLLM hides paths from its clients.
        raise RefusalError(f"The LoRA adapter {failed.name!r} cannot be loaded: {cause}") from None
