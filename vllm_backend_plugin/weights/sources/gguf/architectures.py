"""Finds the family's mapping for a GGUF model's architecture."""

from importlib import import_module
from pathlib import Path

from vllm_backend_errors import RefusalError
from vllm_backend_models import families
from vllm_backend_models.gguf.architecture import Architecture
from vllm_backend_models.gguf.model import GgufModel

ARCHITECTURES: dict[str, Architecture] = {
    name: architecture
    for file in sorted(Path(families.__file__).parent.glob("*/gguf.py"))
    for name, architecture in import_module(
        f"{families.__name__}.{file.parent.name}.gguf"
    ).ARCHITECTURES.items()
}


def architecture_of(model: GgufModel) -> Architecture:
    name = model.architecture
    if (kind := model.setting("general.type", str, "model")) != "model":
        remedy = "Name it in --lora-modules" if kind == "adapter" else "Name the model's file"
        raise RefusalError(f"{model.path} is no model: its type is {kind}. {remedy}.")
    if name not in ARCHITECTURES:
        raise RefusalError(
            f"{model.path} has the architecture {name}, which vllm-backend-plugin cannot read from "
            f"GGUF. Serve its Hugging Face checkpoint, or a file of {', '.join(ARCHITECTURES)}."
        )
    if any(".hadamard." in key for key in model.metadata):
        raise RefusalError(
            f"{model.path} has a Hadamard rotation folded into its weights, which "
            "vllm-backend-plugin does not apply. Serve a file of the model without it."
        )
    return ARCHITECTURES[name].variant(model) or ARCHITECTURES[name]
