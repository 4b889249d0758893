"""The `qwen2` and `qwen2vl` architectures."""

from dataclasses import replace

from vllm_backend_models.gguf.architecture import Architecture, usual_config, without_window
from vllm_backend_models.gguf.settings import Config, ModelSettings
from vllm_backend_models.gguf.tensor_names import ATTENTION, MLP, NORMS


def qwen_config(settings: ModelSettings) -> Config:
    return usual_config(settings) | without_window(settings)


def text_of_image_model(plain: Architecture) -> Architecture:
    """Text has the same position on each axis of the rotary, so alone it is the `plain` model."""

    def config(settings: ModelSettings) -> Config:
        settings.ignore("rope.dimension_sections", "n_deepstack_layers")
        return plain.config(settings)

    def adopt(original: Config) -> Config:
        if "_vl" not in original.get("model_type", ""):
            return original
        # Early configs have the rotary in two keys, and call its type mrope.
        text: Config = original | {"model_type": next(iter(plain.classes))}
        given = text.pop("rope_scaling", None) or text.get("rope_parameters", {})
        rotary = {key: each for key, each in given.items() if "mrope" not in f"{key}{each}"}
        rotary = {"rope_type": rotary.pop("type", "default"), **rotary}
        rotary.setdefault("rope_theta", text.pop("rope_theta", None))
        text.pop("vision_config", None)
        return text | {"rope_parameters": rotary}

    return replace(plain, config=config, adopt=adopt)


_QWEN2 = Architecture({"qwen2": "Qwen2ForCausalLM"}, NORMS | ATTENTION | MLP, qwen_config)
ARCHITECTURES = {"qwen2": _QWEN2, "qwen2vl": text_of_image_model(_QWEN2)}
