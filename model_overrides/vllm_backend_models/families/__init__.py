"""The families on the fused decoder. Each file or folder has a `FAMILY`, and needs no listing."""

import pkgutil
from importlib import import_module
from typing import Any

from vllm_backend_models.roles import NotExpressibleError
from vllm_backend_models.spec import Family

FAMILIES: tuple[Family, ...] = tuple(
    import_module(f"{__name__}.{module.name}").FAMILY for module in pkgutil.iter_modules(__path__)
)


def find_family(config: Any) -> Family | None:
    """Finds a model's family by its config, since many families share one vLLM class."""
    architectures = set(config.architectures or ())
    return next((each for each in FAMILIES if architectures & set(each.architectures)), None)


def in_whole_model(name: str, config: Any) -> str:
    """Turns the name of a text model's tensor into its name in an image model, if that is one."""
    family = find_family(config)
    if not (family and family.encoders) or name.startswith(family.encoders):
        return name
    if name.startswith("lm_head.") and family.decoder.endswith(".model"):
        return family.decoder.removesuffix("model") + name
    return family.decoder + name.removeprefix("model") if name.startswith("model.") else name


def transcribes(config: Any) -> bool:
    """Tells whether every prompt of the model is a sound."""
    family = find_family(config)
    return bool(family and family.tower and family.tower.modality == "audio")


def state_divisor(config: Any) -> float:
    """Returns what the model's outer forward divides the decoder's last states by."""
    family = find_family(config)
    return family.state_divisor(config.get_text_config()) if family else 1


def why_unfused(config: Any) -> str | None:
    """Tells what keeps a model off the fused decoder, as far as its config shows."""
    if (family := find_family(config)) is None:
        return "no family describes it"
    try:
        family.layer_specs(config.get_text_config())
    except NotExpressibleError as cause:
        return str(cause)
    return None
