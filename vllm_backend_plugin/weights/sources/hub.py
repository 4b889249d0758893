"""Finds the checkpoint of a model that is named by its folder or by its name on the hub."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from huggingface_hub.errors import HFValidationError, LocalEntryNotFoundError
from vllm.config import LoadConfig
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.transformers_utils.repo_utils import file_or_path_exists, hf_api, is_mistral_model_repo

from vllm_backend_plugin.weights.sources import files


def with_settled_format(
    load: LoadConfig, model: str, revision: str | None, config_format: str = "auto"
) -> LoadConfig:
    """Turns `auto` into the format that goes with the config file that vLLM reads."""
    if load.load_format != "auto":
        return load
    mistral = config_format == "mistral" or (
        config_format == "auto"
        and file_or_path_exists(model, "params.json", revision)
        and is_mistral_model_repo(model, revision)
    )
    return replace(load, load_format="mistral" if mistral else "hf")


def checkpoint_on_disk(
    model: str, revision: str | None, load: LoadConfig
) -> files.Checkpoint | None:
    """Returns the local checkpoint, or None if some of it has yet to be downloaded."""
    if Path(model).is_dir():
        return files.find_checkpoint(Path(model), load.load_format)
    with suppress(LocalEntryNotFoundError, HFValidationError, files.MissingWeightsError):
        snapshot = hf_api().snapshot_download(
            model,
            revision=revision,
            cache_dir=load.download_dir,
            local_files_only=True,
            ignore_patterns="*",
        )
        # Under other names, nothing tells whether all the shards are here.
        return files.find_checkpoint(Path(snapshot), load.load_format, usual_names_only=True)
    return None


def download_checkpoint(model: str, revision: str | None, load: LoadConfig) -> files.Checkpoint:
    folder = DefaultModelLoader(load)._prepare_weights(model, None, revision, True, None)[0]
    return files.find_checkpoint(Path(folder), load.load_format)


def short_name(model: str) -> str:
    """Returns the last part of the model's name, also where offline vLLM has its snapshot's."""
    path = Path(model)
    in_hub_cache = path.parent.name == "snapshots" and path.parents[1].name.startswith("models--")
    return path.parents[1].name.rpartition("--")[2] if in_hub_cache else path.name
