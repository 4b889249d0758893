"""Checks the user's arguments before vLLM reads them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS

from vllm_backend_errors import RefusalError
from vllm_backend_plugin.startup.gguf import redirect_gguf
from vllm_backend_plugin.startup.prefixes import connect_disk_cache
from vllm_backend_plugin.system.errors import describe_fields
from vllm_backend_plugin.system.foreign_checks import as_refusal
from vllm_backend_plugin.weights.schemes.config import METHOD, METHOD_4_BITS

# This is vLLM's own, since the patch of it imports this module first.
_create_engine_config = EngineArgs.create_engine_config

_MODEL_FILES = "config.json", "params.json", "preprocessor_config.json"
_TOKENIZER_FILES = "special_tokens_map.json", "tokenizer_config.json"


def checked_config(
    arguments: EngineArgs, usage_context: Any = None, headless: bool = False
) -> VllmConfig:
    """Creates vLLM's config, with the quick checks that need only arguments and config files."""
    redirect_gguf(arguments)
    if arguments.quantization not in (None, *QUANTIZATION_METHODS):
        raise RefusalError(
            f"No quantization is called {arguments.quantization}. For int8, use "
            f"--quantization {METHOD}, and for 4 bits {METHOD_4_BITS}. A checkpoint that is "
            "quantized already needs no flag."
        )
    # vLLM picks a backend itself for some models, so later the user's choice cannot be told apart.
    attention, named = arguments.attention_config, arguments.attention_backend or "auto"
    if str(named).lower() != "auto" or attention.backend or attention.backend_per_kind:
        raise RefusalError(
            "vllm-backend-plugin does not support --attention-backend. Leave it out."
        )
    require_json_files(arguments)
    connect_disk_cache(arguments)
    with unwrapped_refusals():
        return _create_engine_config(arguments, usage_context, headless)


@contextmanager
def unwrapped_refusals() -> Iterator[None]:
    """Raises a refusal as itself. vLLM's configs would wrap it in a dump of all their fields."""
    try:
        yield
    except ValidationError as error:
        fault = error.errors()[0]
        if fault["loc"]:  # An option has a value that its field does not take.
            raise RefusalError(describe_fields(error)) from None
        raise as_refusal(fault.get("ctx", {}).get("error", error)) from None
    except (ValueError, OSError) as error:
        if (refusal := as_refusal(error)) is error:
            raise
        raise refusal from None


def require_json_files(arguments: EngineArgs) -> None:
    """Names a broken file among those that will be read, which transformers does not always do."""
    model, generation = arguments.model, arguments.generation_config
    files = [Path(model, name) for name in _MODEL_FILES]
    if not arguments.skip_tokenizer_init:
        files += [Path(arguments.tokenizer or model, name) for name in _TOKENIZER_FILES]
    if generation != "vllm":
        files.append(Path(model if generation == "auto" else generation, "generation_config.json"))
    for file in filter(Path.is_file, files):
        try:
            json.loads(file.read_text(encoding="utf-8"))  # as transformers will
        except ValueError as error:
            raise RefusalError(
                f"{file} is not valid JSON: {error}. Correct it, and save it as UTF-8 without a "
                "BOM."
            ) from None
