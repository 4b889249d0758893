"""Chooses the projector, the `mmproj` file that lets a GGUF model see images."""

import re
from collections.abc import Callable
from pathlib import Path

from vllm.logger import init_logger

from vllm_backend_errors import RefusalError
from vllm_backend_models.gguf.model import GgufModel, open_model
from vllm_backend_plugin.weights.sources.gguf.image_model import ImageModel
from vllm_backend_plugin.weights.sources.gguf.locating import models_beside, projectors_beside

logger = init_logger(f"vllm.{__name__}")

Join = Callable[[GgufModel], ImageModel]


def with_named_projector(name: str, folders: list[Path], join: Join) -> ImageModel:
    """`name` is a path, or that of a file in one of the model's `folders`."""
    path = Path(name).expanduser()
    return join(open_model(next(filter(Path.exists, (path, *(x / path for x in folders))), path)))


def with_found_projector(model: GgufModel, folders: list[Path], join: Join) -> ImageModel | None:
    """Takes the best projector that fits. Nobody asked for these, so none stops the start."""
    causes, files = [], []
    for path in projectors_beside(model.path, folders):
        try:
            files.append(open_model(path))
        except RefusalError as error:
            causes.append(error)
    for file in sorted(files, key=lambda file: not _is_named_for(file, model)):
        try:
            _require_no_other_owner(file, model)
            joined = join(file)
        except RefusalError as error:
            causes.append(error)
        else:
            logger.info("Images go through %s. --language-model-only leaves it out.", file.path)
            return joined
    if causes:
        logger.warning("%s Until then, the model takes no images.", causes[0])
    return None


def _letters(name: object) -> str:
    return re.sub(r"[\W_]", "", str(name or "")).lower()


def _name(file: GgufModel) -> str:
    return _letters(file.metadata.get("general.name"))


def _is_named_for(file: GgufModel, model: GgufModel) -> bool:
    return _name(file) == _name(model) or _name(file) in _letters(model.path.name)


def _require_no_other_owner(file: GgufModel, model: GgufModel) -> None:
    """Models of one size, such as Mistral Small and Ministral 14B, differ only by their names."""
    if _is_named_for(file, model):
        return
    for other in models_beside(file.path):
        if _name(file) in _letters(other.name):
            raise RefusalError(
                f"{file.path} has the name of {other.name}, not of {model.path.name}. If it is "
                'for both, name it in --additional-config, as {"mmproj": "FILE"}.'
            )
