"""Loads quantized checkpoints strictly, packs their weights once, and maps them from the cache."""

import re
import time
import traceback
from collections.abc import Collection, Iterator
from itertools import product
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from vllm.config import LoadConfig, ModelConfig, get_current_vllm_config
from vllm.distributed import get_tp_group
from vllm.logger import init_logger

from vllm_backend_errors import RefusalError
from vllm_backend_models.gguf.naming import is_gguf
from vllm_backend_models.layers.experts import experts_in
from vllm_backend_ops.registry import active_device
from vllm_backend_plugin.system import host
from vllm_backend_plugin.system.heap import release_free_memory
from vllm_backend_plugin.weights import cache, packed
from vllm_backend_plugin.weights.cache.checksums import CHECKSUMS
from vllm_backend_plugin.weights.cache.roots import require_room
from vllm_backend_plugin.weights.float_loader import CheckpointLoader
from vllm_backend_plugin.weights.on_disk import DiskMemory, move_to_disk
from vllm_backend_plugin.weights.schemes.detection import SIDE_FILE
from vllm_backend_plugin.weights.schemes.method import QuantizedMethod
from vllm_backend_plugin.weights.schemes.parameters import require_finite
from vllm_backend_plugin.weights.schemes.tied_table import (
    quantize_embedding,
    quantize_heads,
    tie_head,
)
from vllm_backend_plugin.weights.sources.files import find_checkpoint, is_shard, open_shard
from vllm_backend_plugin.weights.sources.hub import short_name

logger = init_logger(f"vllm.{__name__}")


class UnloadableTensorError(RefusalError):
    """The model does not take a tensor that the checkpoint holds."""

    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name


class QuantizedLoader(CheckpointLoader):
    """Loads a quantized checkpoint, or the conversion that the load plan names."""

    def __init__(self, load_config: LoadConfig) -> None:
        super().__init__(load_config)
        folder = self.plan.conversion
        self._conversion = find_checkpoint(folder, "safetensors") if folder else None
        self._needs_qweights = True
        self._loading: tuple[Path, str] | None = None

    def weight_files(self, model: str, revision: str | None) -> list[Path]:
        return self._conversion.files if self._conversion else super().weight_files(model, revision)

    def load_weights(self, model: nn.Module, model_config: ModelConfig) -> None:
        with active_device():
            self._quantize_tables(model, model_config)
        layers = {
            name: layer
            for name, layer in model.named_modules()
            if isinstance(getattr(layer, "quant_method", None), QuantizedMethod)
            and not layer.qweight.is_meta
        }
        if folder := self.plan.scratch_folder:
            self._load_on_disk(model, model_config, layers.values(), folder)
            return
        if not (layers and self.plan.uses_cache):
            self._load(model, model_config)
            return
        loaded = False

        def load_and_pack(folder: Path) -> None:
            nonlocal loaded
            self._load(model, model_config)
            loaded = True
            require_room(folder.parent, sum(each.qweight.nbytes for each in layers.values()))
            packed.write_packed(((n, m.quant_method.pack(m)) for n, m in layers.items()), folder)

        try:
            entry = cache.provide(self._packed_key(layers, model_config), load_and_pack)
        except cache.UnwritableError as error:
            logger.warning("%s Until then, each start repacks the weights into memory.", error)
            if not loaded:
                self._load(model, model_config)
            release_free_memory()
            return
        if not loaded:
            self._needs_qweights = self.enable_weights_track = False  # checked when it was packed
            self._load(model, model_config)
        for layer in layers.values():  # The copies go first, so that the weights are held once.
            layer.quant_method.use_packed(layer, layer.qweight.new_empty(0))
        release_free_memory()
        for name, weight in packed.map_packed(entry).items():
            layers[name].quant_method.use_packed(layers[name], weight)
        logger.info("The packed weights are mapped from %s.", entry)

    def get_all_weights(
        self, model_config: ModelConfig, model: nn.Module
    ) -> Iterator[tuple[str, Tensor]]:
        def checked() -> Iterator[tuple[str, Tensor]]:
            for place, name, tensor in self._stored_tensors(model_config, model):
                self._loading = place, name
                if name.endswith((".weight", ".bias")) and tensor.is_floating_point():
                    require_finite(tensor)
                yield name, tensor
                self._loading = None

        return get_current_vllm_config().quant_config.translate(checked())

    def track_weights_loading(
        self, model: nn.Module, loaded_weights: set[str] | None, quantized: bool = False
    ) -> None:
        for path, experts in experts_in(model).items() if loaded_weights is not None else ():
            whole = dict(experts.named_parameters()).keys() - experts.missing().keys()
            loaded_weights = {*(loaded_weights or ()), *(f"{path}.{name}" for name in whole)}
        try:
            super().track_weights_loading(model, loaded_weights, quantized)
        except ValueError as error:
            missing = ", ".join(sorted(re.findall("'([^']+)'", str(error)))[:5])
            for ours, theirs in get_current_vllm_config().quant_config.stored_names.items():
                missing = missing.replace(ours, theirs)
            raise RefusalError(
                f"{self._folder} has no tensor for {missing}. Copy or quantize the model again."
            ) from None

    def _quantize_tables(self, model: nn.Module, model_config: ModelConfig) -> None:
        config = get_current_vllm_config().quant_config
        if not (scheme := config.table_scheme()):
            return
        table = quantize_embedding(model, scheme, config.float_tables)
        # vLLM unties a source that stores its table twice, but its conversion has only one.
        untied = self._conversion and model_config.word_embeddings_untied_by_checkpoint
        if model_config.hf_text_config.tie_word_embeddings or untied:
            tie_head(model, table)
        elif scheme := config.scheme_of("lm_head", is_head=True):
            quantize_heads(model, scheme)

    def _load_on_disk(
        self, model: nn.Module, model_config: ModelConfig, layers: Collection[Any], folder: Path
    ) -> None:
        move_to_disk(model, folder)
        self._load(model, model_config)
        # The spare bytes are for padding, so that one file keeps the experts in a stack.
        memory = DiskMemory(folder, sum(each.qweight.nbytes for each in layers) * 17 // 16)
        for layer in layers:
            weight = layer.quant_method.pack(layer)
            layer.quant_method.use_packed(layer, memory.empty_like(weight).copy_(weight))

    def _load(self, model: nn.Module, model_config: ModelConfig) -> None:
        self._folder = self._conversion.folder if self._conversion else model_config.model
        if self._conversion and self.plan.uses_cache and self._needs_qweights:
            cache.require_whole_int8(self._conversion.folder)
        self.counter_before_loading_weights = time.perf_counter()
        try:
            super().load_weights(model, model_config)
        except (ValueError, RuntimeError, AssertionError, LookupError, AttributeError) as error:
            if self._loading is None:
                raise
            place, name = self._loading
            if not (isinstance(error, RefusalError) or _is_from_vllm(error)):
                error.add_note(f"This was while loading {name} from {place}.")
                raise
            # What vLLM says of an unknown name or a wrong shape is about its own insides.
            cause = error if isinstance(error, ValueError) else "It does not fit the config."
            message = f"{place}: cannot load {name}. {cause} Copy or quantize the model again."
            raise UnloadableTensorError(message, name) from error

    def _stored_tensors(
        self, model_config: ModelConfig, model: nn.Module
    ) -> Iterator[tuple[Path, str, Tensor]]:
        files = self.weight_files(model_config.model, model_config.revision)
        if not is_shard(files[0]):
            for name, tensor in super().get_all_weights(model_config, model):
                yield files[0].parent, name, tensor
            return
        config = get_current_vllm_config().quant_config
        # Float tables are the largest tensors. They come first, while there is room for two copies.
        for wants_packed, file in product((False, True)[: 1 + self._needs_qweights], files):
            with self._open(file) as shard:
                for name in filter(self._takes, shard.keys()):
                    if config.is_packed(name, shard.get_slice(name).get_dtype()) == wants_packed:
                        yield file, name, shard.get_tensor(name)

    def _open(self, file: Path) -> Any:
        return open_shard(file)

    def _takes(self, name: str) -> bool:
        return True

    def _packed_key(self, layers: dict[str, Any], model_config: ModelConfig) -> cache.Key:
        formats = {name: layer.quant_method.scheme.format for name, layer in layers.items()}
        layouts = {kind: packed.layout(kind) for kind in set(formats.values())}
        settings = {
            "layers": [(n, m.qweight.shape, layouts[formats[n]]) for n, m in layers.items()],
            "rank": (get_tp_group().rank_in_group, get_tp_group().world_size),
            "implementation": model_config.architecture,
        }
        # Linux caches a file on the node that first reads it, so each node needs its own.
        settings |= {"node": node} if (node := host.own_node()) else {}
        if self._conversion:
            files = [self._conversion.folder / CHECKSUMS]
        else:
            files = self.weight_files(model_config.model, model_config.revision)
            folder = Path(model_config.model) if is_gguf(files[0]) else files[0].parent
            files = [*files, *folder.glob("config.json"), *folder.glob(SIDE_FILE)]
            # A float head that is quantized as it loads has been cast first.
            settings["dtype"] = str(model_config.dtype)
        name = short_name(model_config.model)
        return cache.Key("packed", name, files[0], files, settings=settings)


def _is_from_vllm(error: Exception) -> bool:
    """Tells whether vLLM raised the error, as its loaders do for a tensor that does not fit."""
    modules = (frame.f_globals["__name__"] for frame, _ in traceback.walk_tb(error.__traceback__))
    return [name for name in modules if name.startswith("vllm")][-1].startswith("vllm.")
