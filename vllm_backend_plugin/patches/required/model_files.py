"""Chooses which of a model's files are read, also where vLLM makes no engine's config."""

from pathlib import Path

from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError
from vllm.config import ModelConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.logger import init_logger
from vllm.transformers_utils.repo_utils import get_model_path

from vllm_backend_plugin.patches.upstream_fixes.pooling.config import naming_unserved_modules
from vllm_backend_plugin.patching import Method, PatchSet
from vllm_backend_plugin.startup.arguments import unwrapped_refusals
from vllm_backend_plugin.startup.gguf import redirect_gguf
from vllm_backend_plugin.startup.mistral import switch_layout
from vllm_backend_plugin.weights.sources.gguf.locating import names_gguf

logger = init_logger(f"vllm.{__name__}")

FILE_PATCHES = PatchSet(
    "Before a hook could see it, vLLM takes any model that is no folder for a name on the hub, and "
    "chooses between Mistral's two layouts."
)


@FILE_PATCHES.wraps(f"{EngineArgs.__module__}.EngineArgs.create_model_config")
def _create_model_config(original: Method, self: EngineArgs) -> ModelConfig:
    redirect_gguf(self)
    try:
        return _in_best_layout(original, self)
    except HfHubHTTPError as error:
        if not (error.response.is_server_error and (folder := _cached_snapshot(self))):
            raise
        logger.warning("The hub answers %d, so %s is served.", error.response.status_code, folder)
    self.tokenizer = None if self.tokenizer == self.model else self.tokenizer
    self.served_model_name, self.model = self.served_model_name or self.model, folder
    return _in_best_layout(original, self)


def _in_best_layout(create: Method, arguments: EngineArgs) -> ModelConfig:
    with naming_unserved_modules(arguments.model, arguments.revision), unwrapped_refusals():
        model = create(arguments)
        return create(arguments) if switch_layout(arguments, model) else model


def _cached_snapshot(arguments: EngineArgs) -> str | None:
    config = try_to_load_from_cache(arguments.model, "config.json", revision=arguments.revision)
    return str(Path(config).parent) if isinstance(config, str) else None


@FILE_PATCHES.replaces(f"{EngineArgs.__module__}.get_model_path")
def _path_when_offline(model: str | Path, revision: str | None = None) -> str | Path:
    return model if names_gguf(str(model)) else get_model_path(model, revision)
