"""Loads SmoothQuant models. A float checkpoint is converted once, and weights are packed once."""

import copy
import hashlib
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from vllm.config import LoadConfig, ModelConfig, VllmConfig
from vllm.distributed import get_tp_group
from vllm.logger import init_logger
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from vllm_backend_plugin.quantization import cache, packed, recipe
from vllm_backend_plugin.quantization.calibration import CALIBRATION_TEXT
from vllm_backend_plugin.quantization.config import FORMAT_VERSION, is_smoothquant
from vllm_backend_plugin.quantization.method import SmoothQuantLinearMethod
from vllm_backend_plugin.quantization.source import Source

logger = init_logger(f"vllm.{__name__}")

LOAD_FORMAT = "smoothquant_cache"


class SmoothQuantLoader(DefaultModelLoader):
    """With an `entry` of the cache, it reads the weights there; the config stays the source's."""

    def __init__(self, load_config: LoadConfig) -> None:
        self._entry = load_config.model_loader_extra_config["entry"]
        self._needs_qweights = True
        strict = {"enable_weights_track": True}  # refuses missing tensors
        super().__init__(replace(load_config, load_format="auto", model_loader_extra_config=strict))

    def get_all_weights(
        self, model_config: ModelConfig, model: nn.Module
    ) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in super().get_all_weights(self._stored(model_config), model):
            if self._needs_qweights or not name.endswith(".qweight"):
                yield name, tensor

    def load_weights(self, model: nn.Module, model_config: ModelConfig) -> None:
        layers = {
            name: layer
            for name, layer in model.named_modules()
            if isinstance(getattr(layer, "quant_method", None), SmoothQuantLinearMethod)
        }
        if not layers:
            super().load_weights(model, model_config)
            return
        entry, loaded = self._packed_entry(layers, model_config), False

        def load_and_pack(folder: Path) -> None:
            nonlocal loaded
            DefaultModelLoader.load_weights(self, model, model_config)
            loaded = True
            packed.write_packed(((n, m.quant_method.pack(m)) for n, m in layers.items()), folder)

        try:
            cache.fill_once(entry, load_and_pack)
        except cache.UnwritableError as error:
            logger.warning("%s Until then, each start packs a copy of its own.", error)
            if not loaded:
                super().load_weights(model, model_config)
            return
        if not loaded:
            self._needs_qweights = self.enable_weights_track = False  # checked when it was packed
            super().load_weights(model, model_config)
        for name, weight in packed.map_packed(entry).items():
            layers[name].quant_method.use_packed(layers[name], weight)
        logger.info("The packed weights are mapped from %s.", entry)

    def _stored(self, model_config: ModelConfig) -> ModelConfig:
        stored = copy.copy(model_config)
        stored.model = self._entry or model_config.model
        return stored

    def _packed_entry(self, layers: dict[str, Any], model_config: ModelConfig) -> Path:
        stored = self._stored(model_config)
        settings = {
            "layout": packed.layout(),
            "layers": [(name, layer.qweight.shape) for name, layer in layers.items()],
            "rank": (get_tp_group().rank_in_group, get_tp_group().world_size),
            "implementation": model_config.architecture,
        }
        files = _files(self, stored.model, stored.revision)
        return cache.entry_path(f"{model_config.model.rstrip('/')}-packed", files, settings)


def quantize_if_asked(config: VllmConfig) -> None:
    """Runs before any worker starts, where no start-up timeout is ticking."""
    load, stored = config.load_config, config.model_config.model_arch_config.quantization_config
    if not is_smoothquant(config.quant_config) or load.load_format == LOAD_FORMAT:
        return
    if stored and (load.load_format != "auto" or load.model_loader_extra_config):
        return  # the user has chosen how it loads
    entry = None if stored else str(_converted(config))
    load.load_format, load.model_loader_extra_config = LOAD_FORMAT, {"entry": entry}


def _converted(config: VllmConfig) -> Path:
    loader = get_model_loader(config.load_config)
    if type(loader) is not DefaultModelLoader:
        raise ValueError(
            "--quantization smoothquant cannot convert from --load-format "
            f"{config.load_config.load_format}. Leave one of the two out."
        )
    source, ranks = Source.of(config), config.parallel_config.tensor_parallel_size
    settings = {
        "source": asdict(source),
        "recipe": [FORMAT_VERSION, recipe.ALPHA, recipe.LARGEST_ROTATION, ranks],
        "text": hashlib.sha256(CALIBRATION_TEXT.read_bytes()).hexdigest(),
    }
    entry = cache.entry_path(source.model, _files(loader, source.model, source.revision), settings)

    def convert(folder: Path) -> None:
        from vllm_backend_plugin.quantization.child import convert_in_child

        logger.info("Quantizing %s to int8. Later starts will skip this.", source.model)
        convert_in_child(source, folder, ranks)

    cache.fill_once(entry, convert)
    logger.info("The int8 weights are in %s.", entry)
    return entry


def _files(loader: DefaultModelLoader, model: str, revision: str | None) -> list[Path]:
    """The weights, downloaded if need be, and the config beside them."""
    folder, weights, *_ = loader._prepare_weights(model, None, revision, True, None)
    return [*map(Path, weights), *Path(folder).glob("config.json")]
