"""Points arguments that name a GGUF model at the folders that stand in for it."""

from functools import partial
from json import JSONDecodeError
from pathlib import Path
from typing import Any

from vllm import envs
from vllm.engine.arg_utils import EngineArgs
from vllm.logger import init_logger
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from vllm_backend_errors import RefusalError
from vllm_backend_models.gguf.naming import PARTS_FILE
from vllm_backend_plugin.settings import Settings
from vllm_backend_plugin.weights.sources.gguf.locating import (
    find_gguf,
    folders_of,
    names_gguf,
    with_default_tag,
)

logger = init_logger(f"vllm.{__name__}")


def redirect_gguf(arguments: EngineArgs, download: bool = True) -> None:
    """Rewrites a GGUF model or tokenizer argument in place, once. The served name is kept."""
    hub = {"cache_dir": arguments.download_dir, "token": arguments.hf_token}
    name = with_default_tag(str(arguments.model), revision=arguments.revision, **hub)
    tokenizer, roles, projector = None, None, _wanted_projector(arguments)
    if arguments.quantization not in (None, "gguf") and names_gguf(name):
        raise RefusalError(
            f"{arguments.model} is a GGUF model, which is served as it is. Leave out "
            "--quantization, or quantize the model's Hugging Face checkpoint."
        )
    if model := find_gguf(name, download, projector, revision=arguments.revision, **hub):
        if arguments.tokenizer in (None, arguments.model):
            tokenizer, arguments.tokenizer = model, None
        roles = _redirect_model(arguments, model, projector, folders_of(name, model))
    elif isinstance(projector, str) and not Path(name, PARTS_FILE).is_file():
        raise RefusalError(f"{name} is no GGUF model, so it takes no mmproj. Leave that out.")
    if arguments.tokenizer and not _has_tokenizer(Path(arguments.tokenizer)):
        tokenizer = find_gguf(
            arguments.tokenizer, download, revision=arguments.tokenizer_revision, **hub
        )
    if tokenizer and not arguments.skip_tokenizer_init:
        from vllm_backend_models.gguf.model import open_model
        from vllm_backend_plugin.weights.gguf_folders import tokenizer_folder

        arguments.tokenizer = str(tokenizer_folder(open_model(tokenizer), roles))


def _wanted_projector(arguments: EngineArgs) -> str | bool:
    """Returns the projector's name, or else whether to look for one."""
    if arguments.language_model_only:
        return False
    # With these, a text model works where an image model may not. Its adapters have other names.
    text_only = arguments.enable_lora, arguments.skip_tokenizer_init, envs.VLLM_BATCH_INVARIANT
    named = Settings.among_others(arguments.additional_config).mmproj
    return named or not (any(text_only) or arguments.runner == "pooling")


def _redirect_model(
    arguments: EngineArgs, path: Path, projector: str | bool, folders: list[Path]
) -> dict[str, str] | None:
    """Returns the special tokens of images, if the model takes them."""
    # The gguf package takes a while to import, which other starts should not pay for.
    from vllm_backend_models.gguf.encoders import classifies
    from vllm_backend_models.gguf.model import open_model
    from vllm_backend_plugin.startup.projector import with_found_projector, with_named_projector
    from vllm_backend_plugin.weights.gguf_folders import model_folder
    from vllm_backend_plugin.weights.sources.gguf.architectures import architecture_of
    from vllm_backend_plugin.weights.sources.gguf.config import adopted_config, own_config
    from vllm_backend_plugin.weights.sources.gguf.image_model import image_model
    from vllm_backend_plugin.weights.sources.gguf.pooling import pooling_mode
    from vllm_backend_plugin.weights.sources.gguf.sampling import require_vllm_sampling

    model, original = open_model(path), None
    if source := arguments.hf_config_path:
        original = _original_config(source)
        config = adopted_config(model, original, source)
    else:
        config = own_config(model)
    pools = pooling_mode(model) or classifies(model)
    if architecture_of(model).is_encoder and not (pools or arguments.pooler_config):
        logger.warning(
            "%s has no pooling_type, so one token stands for each text. If the model was trained "
            """to take their mean, give --pooler-config '{"pooling_type": "MEAN"}'.""",
            path.name,
        )
    if arguments.generation_config == "auto" and (arguments.runner == "generate" or not pools):
        require_vllm_sampling(model)
    join = partial(image_model, model, text=config, original=original)
    images = None
    if isinstance(projector, str):
        images = with_named_projector(projector, folders, join)
    elif projector and not pools:
        images = with_found_projector(model, folders, join)

    # Commands that were written for vLLM's own GGUF loader name it in these.
    arguments.quantization = None
    if arguments.load_format == "gguf":
        arguments.load_format = "auto"
    arguments.served_model_name = arguments.served_model_name or arguments.model
    arguments.model, arguments.config_format = str(model_folder(model, config, images)), "hf"
    arguments.hf_config_path = None
    return images.tokens if images else None


def _original_config(source: str) -> dict[str, Any]:
    try:
        config = get_hf_file_to_dict("config.json", source, None)
    except JSONDecodeError as error:
        raise RefusalError(f"The config.json of {source} is no JSON: {error}. Mend it.") from None
    if config is None:
        raise RefusalError(f"--hf-config-path names {source}, which has no config.json.")
    return config


def _has_tokenizer(folder: Path) -> bool:
    return folder.is_dir() and any(folder.glob("tokenizer*"))
