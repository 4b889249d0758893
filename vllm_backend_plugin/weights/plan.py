"""The load plan: all that start-up has decided about the weights, for the workers' loaders."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm.config import LoadConfig

from vllm_backend_errors import RefusalError

FLOAT_LOADER, QUANTIZED_LOADER = "vllm_backend_float", "vllm_backend_quantized"
"""The names under which our loaders are registered with vLLM."""

_KEY = "load_plan"


@dataclass(frozen=True)
class LoadPlan:
    quantized: bool
    load_format: str = "auto"
    """The user's `--load-format`, by which vLLM reads the model's own files."""
    model: str = ""
    files: tuple[Path, ...] = ()
    """The weight files of `model`. The loader looks for those of any other model itself."""
    conversion: Path | None = None
    """The folder of a conversion, whose weights are read in the place of the model's own."""
    uses_cache: bool = False
    """Whether packed weights are written to the cache once, and mapped by every process."""
    scratch_folder: Path | None = None
    """If set, the weights are kept in unnamed files there, and not in anonymous memory."""

    def engine_arguments(self, loader_options: dict[str, Any] | None = None) -> dict[str, Any]:
        """Returns the two fields of vLLM's `LoadConfig` that carry the plan to a loader."""
        return {
            "load_format": QUANTIZED_LOADER if self.quantized else FLOAT_LOADER,
            "model_loader_extra_config": (loader_options or {}) | {_KEY: self},
        }


def plan_of(load: LoadConfig) -> LoadPlan | None:
    """Returns the load plan; or None before start-up has made it, and for vLLM's loaders."""
    if load.load_format not in (FLOAT_LOADER, QUANTIZED_LOADER):
        return None
    if _KEY not in load.model_loader_extra_config:
        raise RefusalError(f"--load-format {load.load_format} is the plugin's own. Leave it out.")
    return load.model_loader_extra_config[_KEY]


def loader_options(load: LoadConfig) -> dict[str, Any]:
    """Returns the user's `--model-loader-extra-config`."""
    return {key: value for key, value in load.model_loader_extra_config.items() if key != _KEY}
