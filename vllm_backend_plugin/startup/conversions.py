"""Finds a float model's conversion in the cache, and makes it if it is not there."""

from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from vllm.config import VllmConfig
from vllm.logger import init_logger

from vllm_backend_plugin.conversion.child import convert_in_child
from vllm_backend_plugin.conversion.recipe import USUAL_ROTATION, WIDE_ROTATION, Recipe
from vllm_backend_plugin.conversion.source import Source
from vllm_backend_plugin.startup.schemes import weight_bits
from vllm_backend_plugin.weights import cache
from vllm_backend_plugin.weights.cache.digests import file_digest
from vllm_backend_plugin.weights.sources.files import Checkpoint
from vllm_backend_plugin.weights.sources.hub import short_name

logger = init_logger(f"vllm.{__name__}")


def is_converted(config: VllmConfig, checkpoint: Checkpoint) -> bool:
    return cache.is_known(_key(config, checkpoint))


def conversion_folder(config: VllmConfig, checkpoint: Checkpoint, load_format: str) -> Path:
    """Returns the cached conversion of a checkpoint in `load_format`, converting if need be."""
    source, recipe = replace(Source.of(config), load_format=load_format), _recipe(config)
    fill = partial(_convert, source, recipe)
    # A worker that has packed the int8 tensors before never reads them here.
    folder = cache.provide(_key(config, checkpoint), fill, check_int8=False)
    logger.info("The int%d weights are in %s.", recipe.bits, folder)
    return folder


def _recipe(config: VllmConfig) -> Recipe:
    ranks, bits = config.parallel_config.tensor_parallel_size, weight_bits(config)
    rotation = WIDE_ROTATION if bits == 8 else USUAL_ROTATION
    return Recipe(ranks=ranks, bits=bits, largest_rotation=rotation)


def _key(config: VllmConfig, checkpoint: Checkpoint) -> cache.Key:
    source, recipe = Source.of(config), _recipe(config)
    # The files stand for the model, which has another name and no revision when vLLM is offline.
    own_tokenizer = source.tokenizer in (None, source.model)
    maths = replace(
        source,
        model="",
        revision=None,
        tokenizer=None if own_tokenizer else short_name(source.tokenizer or ""),
        tokenizer_revision=None if own_tokenizer else source.tokenizer_revision,
        load_format="",
        download_dir=None,
    )
    # --hf-config-path names the config that is obeyed, and --hf-overrides is among the maths.
    configs = _config_files(Path(source.hf_config_path)) if source.hf_config_path else []
    settings = asdict(maths), asdict(recipe), list(map(file_digest, configs))
    files = [*checkpoint.files, *_config_files(checkpoint.folder)]
    return cache.Key("converted", short_name(source.model), files[0], files, settings=settings)


def _config_files(folder: Path) -> list[Path]:
    return [*folder.glob("config.json"), *folder.glob("params.json")]


def _convert(source: Source, recipe: Recipe, folder: Path) -> None:
    logger.info("Quantizing %s to int%d. Later starts will skip this.", source.model, recipe.bits)
    convert_in_child(
        source,
        folder,
        ranks=recipe.ranks,
        bits=recipe.bits,
        largest_rotation=recipe.largest_rotation,
    )
