"""How each of llama.cpp's architectures differs from the checkpoints that it is converted from."""

from vllm_backend_errors import RefusalError
from vllm_backend_plugin.weights.sources.gguf.architectures import (
    deepseek,
    delta_net,
    gemma,
    gemma4,
    glm,
    gpt_oss,
    granite,
    lfm2,
    llama,
    olmo,
    phi3,
    qwen,
)
from vllm_backend_plugin.weights.sources.gguf.architectures.common import Architecture
from vllm_backend_plugin.weights.sources.gguf.model import GgufModel

_MODULES = llama, qwen, delta_net, phi3, gemma, gemma4, gpt_oss, granite, olmo, glm, deepseek, lfm2
ARCHITECTURES: dict[str, Architecture] = {
    name: each for module in _MODULES for name, each in module.ARCHITECTURES.items()
}


def architecture_of(model: GgufModel) -> Architecture:
    name = model.setting("general.architecture", str)
    if (kind := model.setting("general.type", str, "model")) != "model":
        raise RefusalError(f"{model.path} is no model: its type is {kind}. Name the model's file.")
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
    return ARCHITECTURES[name]
