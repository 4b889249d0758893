"""Finds the family's mapping for an `mmproj` file, and reads its tensors under vLLM's names."""

import re
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from vllm_backend_errors import RefusalError
from vllm_backend_models import families
from vllm_backend_models.gguf.fusing import make_fusable
from vllm_backend_models.gguf.model import GgufModel
from vllm_backend_models.gguf.parameters import Parameter, Parameters
from vllm_backend_models.gguf.projector import LAYERS, Projector, has_swapped_mlp
from vllm_backend_models.gguf.settings import ModelSettings
from vllm_backend_models.gguf.tensor_names import original_name

PROJECTORS: dict[str, Projector] = {
    name: projector
    for file in sorted(Path(families.__file__).parent.glob("*/mmproj.py"))
    for name, projector in import_module(
        f"{families.__name__}.{file.parent.name}.mmproj"
    ).PROJECTORS.items()
}
_IN_LAYER = re.compile(r"v\.blk\.(\d+)\.(.+)")


class ForeignProjectorError(RefusalError):
    def __init__(self, file: GgufModel, model: GgufModel, cause: str) -> None:
        super().__init__(
            f"{file.path} is the projector of another model than {model.path.name}: {cause}. Take "
            "the mmproj file that was published with the model."
        )


def is_projector(file: GgufModel) -> bool:
    return file.architecture == "clip"


def _type_of(file: GgufModel) -> str:
    """A file that holds an encoder of sounds too has a type for each."""
    usual = file.setting("clip.projector_type", str, "none")
    return file.setting("clip.vision.projector_type", str, usual)


def projector_of(file: GgufModel) -> Projector:
    if not is_projector(file):
        raise RefusalError(
            f"{file.path} is no projector: its architecture is {file.architecture}. Name the "
            "model's mmproj file."
        )
    if (kind := _type_of(file)) not in PROJECTORS:
        raise RefusalError(
            f"{file.path} is a projector of the type {kind}, which vllm-backend-plugin cannot read "
            f"from GGUF. It reads {', '.join(PROJECTORS)}. Serve the model's Hugging Face "
            "checkpoint."
        )
    return PROJECTORS[kind]


def require_fit(file: GgufModel, model: GgufModel) -> None:
    """Refuses another model's projector, as far as the two headers' settings and shapes show."""
    projector, settings, text = projector_of(file), ModelSettings(file), ModelSettings(model)
    if model.architecture not in projector.classes:
        wanted = " or ".join(projector.classes)
        cause = f"it is for the architecture {wanted}, not {model.architecture}"
        raise ForeignProjectorError(file, model, cause)
    width = text.size("embedding_length")
    if (given := settings.take("vision.projection_dim", int, 0)) not in (0, width):
        cause = f"it gives embeddings of {given:,} values, and the model takes {width:,}"
        raise ForeignProjectorError(file, model, cause)
    if misfit := projector.misfit(settings, text):
        raise ForeignProjectorError(file, model, misfit)


def projector_parameters(file: GgufModel) -> Parameters:
    """Returns the parameters. Only the linears of the encoder's layers stay quantized."""
    projector, settings, found = projector_of(file), ModelSettings(file), Parameters()
    names, outer = (
        dict(projector.names),
        {**projector.outer_names, **projector.numbered_names(settings)},
    )
    settings.at_most(len(file.tensors), LAYERS)  # A model of that many is built to check shapes.
    if has_swapped_mlp(settings):
        names["ffn_up"], names["ffn_down"] = names["ffn_down"], names["ffn_up"]
    for name, stored in file.tensors.items():
        if name.startswith(projector.unused):
            continue
        parameter = Parameter.of(stored)
        if match := _IN_LAYER.fullmatch(name):
            parent, own = f"{projector.layers}.{int(match[1])}.", original_name(match[2], names)
        else:
            parent, own, parameter = "", original_name(name, outer), parameter.in_floats()
        if own is None:
            raise RefusalError(
                f"{file.path} holds {name}, which vllm-backend-plugin cannot read from this type "
                "of projector. Serve the model's Hugging Face checkpoint."
            )
        found[parent + own] = parameter
    make_fusable(found)
    projector.restore(found, settings)
    return Parameters({name: replace(each, is_widened=False) for name, each in found.items()})
