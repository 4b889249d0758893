"""Mistral publishes each model in two layouts, side by side. vLLM would read Mistral's own."""

from functools import partial

from vllm.config import ModelConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.logger import init_logger
from vllm.transformers_utils.repo_utils import file_or_path_exists

logger = init_logger(f"vllm.{__name__}")

PIXTRAL = "PixtralForConditionalGeneration"
"""Every model with images has this architecture in Mistral's layout."""
_FLAGS = "config_format", "load_format", "tokenizer_mode"


def switch_layout(arguments: EngineArgs, model: ModelConfig) -> bool:
    """Points the arguments at the Hugging Face layout, if only that can be fused or unpacked."""
    has = partial(file_or_path_exists, model.model, revision=model.revision)
    if switches := bool(
        (model.architecture == PIXTRAL or model.model_arch_config.quantization_config)
        and all(getattr(arguments, flag) == "auto" for flag in _FLAGS)
        and all(map(has, ("params.json", "config.json", "tokenizer.json")))
        and any(map(has, ("model.safetensors", "model.safetensors.index.json")))
    ):
        logger.info("%s is read in its Hugging Face layout (--config-format).", model.model)
        for flag in _FLAGS:
            setattr(arguments, flag, "hf")
    return switches
