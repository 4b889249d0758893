"""Makes a refusal the last line that the user sees, whichever process has raised it."""

from typing import Any

from vllm.v1.engine.core import EngineCoreProc

from vllm_backend_errors import RefusalError
from vllm_backend_plugin.compat import installed_release
from vllm_backend_plugin.patching import Method, PatchSet
from vllm_backend_plugin.startup.arguments import unwrapped_refusals
from vllm_backend_plugin.system.errors import causes_from_children, start_is_refused

CAUSE_PATCHES = PatchSet(
    "When an engine or a worker fails to start, vLLM tells its caller only that it has failed."
)
_run_engine_core = EngineCoreProc.run_engine_core


@CAUSE_PATCHES.wraps("vllm.v1.engine.llm_engine.LLMEngine.__init__")
@CAUSE_PATCHES.wraps("vllm.v1.engine.async_llm.AsyncLLM.__init__")
@CAUSE_PATCHES.wraps("vllm.entrypoints.cli.serve.run_multi_api_server")
@CAUSE_PATCHES.wraps("vllm.entrypoints.cli.serve.run_headless")
def _start_children(original: Method, *args: Any, **kwargs: Any) -> Any:
    with causes_from_children(), unwrapped_refusals():
        return original(*args, **kwargs)


@CAUSE_PATCHES.replaces(f"{EngineCoreProc.__module__}.EngineCoreProc.run_engine_core")
def _run_engine(*args: Any, dp_rank: int = 0, local_dp_rank: int = 0, **kwargs: Any) -> None:
    try:
        _run_engine_core(*args, dp_rank=dp_rank, local_dp_rank=local_dp_rank, **kwargs)
    except Exception:
        if not start_is_refused():
            raise
        raise SystemExit(1) from None


ARCHITECTURE_PATCHES = PatchSet("vLLM refuses an architecture with a list of all the others.")


@ARCHITECTURE_PATCHES.wraps(
    "vllm.model_executor.models.registry._ModelRegistry._raise_for_unsupported"
)
def _name_the_architecture(original: Method, self: Any, architectures: list[str]) -> None:
    if set(architectures) & set(self.get_supported_archs()):  # Its code has failed to import.
        original(self, architectures)
    raise RefusalError(
        f"vLLM {installed_release()} cannot build the architecture {' or '.join(architectures)}. "
        "Serve a model from docs/models.md or docs/census.md."
    )
