"""`--quantization smoothquant` on a float checkpoint: converts it once, and loads the result."""

import copy
import hashlib
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path

from torch import Tensor, nn
from vllm.config import LoadConfig, ModelConfig, VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from vllm_backend_plugin.quantization import cache, recipe
from vllm_backend_plugin.quantization.calibration import CALIBRATION_TEXT
from vllm_backend_plugin.quantization.config import FORMAT_VERSION, is_smoothquant
from vllm_backend_plugin.quantization.source import Source

logger = init_logger(f"vllm.{__name__}")

LOAD_FORMAT = "smoothquant_cache"


class ConvertedModelLoader(DefaultModelLoader):
    """Reads the weights from a cache entry; the config and tokenizer stay the source's."""

    def __init__(self, load_config: LoadConfig) -> None:
        self.entry = load_config.model_loader_extra_config["entry"]
        super().__init__(
            replace(load_config, load_format="safetensors", model_loader_extra_config={})
        )

    def get_all_weights(
        self, model_config: ModelConfig, model: nn.Module
    ) -> Iterator[tuple[str, Tensor]]:
        converted = copy.copy(model_config)
        converted.model = self.entry
        return super().get_all_weights(converted, model)


def quantize_if_asked(config: VllmConfig) -> None:
    """Runs before any worker starts, where no start-up timeout is ticking."""
    load, stored = config.load_config, config.model_config.model_arch_config.quantization_config
    if not is_smoothquant(config.quant_config) or stored or load.load_format == LOAD_FORMAT:
        return
    source, ranks = Source.of(config), config.parallel_config.tensor_parallel_size
    settings = {
        "source": asdict(source),
        "recipe": [FORMAT_VERSION, recipe.ALPHA, recipe.LARGEST_ROTATION, ranks],
        "text": hashlib.sha256(CALIBRATION_TEXT.read_bytes()).hexdigest(),
    }
    entry = cache.entry_path(source.model, _source_files(source, load), settings)

    def convert(folder: Path) -> None:
        from vllm_backend_plugin.quantization.child import convert_in_child

        logger.info("Quantizing %s to int8. Later starts will skip this.", source.model)
        convert_in_child(source, folder, ranks)

    cache.fill_once(entry, convert)
    logger.info("The int8 weights are in %s.", entry)
    load.load_format, load.model_loader_extra_config = LOAD_FORMAT, {"entry": str(entry)}


def _source_files(source: Source, load: LoadConfig) -> list[Path]:
    """The weights, downloaded if need be, and the config beside them."""
    loader = get_model_loader(load)
    if type(loader) is not DefaultModelLoader:
        raise ValueError(
            f"--quantization smoothquant cannot convert from --load-format {load.load_format}. "
            "Leave one of the two out."
        )
    folder, weights, *_ = loader._prepare_weights(source.model, None, source.revision, True, None)
    return [*map(Path, weights), *Path(folder).glob("config.json")]
