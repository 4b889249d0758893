"""Chooses which of a model's files are read, also where vLLM makes no engine's config."""

from pathlib import Path

from vllm.config import ModelConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.transformers_utils.repo_utils import get_model_path

from vllm_backend_plugin.patches.pooling.config import naming_unserved_modules
from vllm_backend_plugin.patches.registry import Method, PatchSet
from vllm_backend_plugin.platform.launch.arguments import unwrapped_refusals
from vllm_backend_plugin.platform.launch.gguf import redirect_gguf
from vllm_backend_plugin.platform.launch.mistral import switch_layout
from vllm_backend_plugin.quantization.gguf.locating import names_gguf

FILE_PATCHES = PatchSet(
    "Before a hook could see it, vLLM takes any model that is no folder for a name on the hub, and "
    "chooses between Mistral's two layouts."
)


@FILE_PATCHES.wraps(f"{EngineArgs.__module__}.EngineArgs.create_model_config")
def _create_model_config(original: Method, self: EngineArgs) -> ModelConfig:
    redirect_gguf(self)
    with naming_unserved_modules(self.model, self.revision), unwrapped_refusals():
        model = original(self)
        return original(self) if switch_layout(self, model) else model


@FILE_PATCHES.replaces(f"{EngineArgs.__module__}.get_model_path")
def _path_when_offline(model: str | Path, revision: str | None = None) -> str | Path:
    return model if names_gguf(str(model)) else get_model_path(model, revision)
