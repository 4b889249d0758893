"""Points arguments that name a GGUF model at the folders that stand in for it."""

from pathlib import Path

from vllm.engine.arg_utils import EngineArgs
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from vllm_backend_errors import RefusalError
from vllm_backend_plugin.weights.sources.gguf.locating import (
    find_gguf,
    names_gguf,
    with_default_tag,
)


def redirect_gguf(arguments: EngineArgs, download: bool = True) -> None:
    """Rewrites a GGUF model or tokenizer argument in place, once. The served name is kept."""
    hub = {"cache_dir": arguments.download_dir, "token": arguments.hf_token}
    name = with_default_tag(str(arguments.model), revision=arguments.revision, **hub)
    tokenizer = None
    if arguments.quantization not in (None, "gguf") and names_gguf(name):
        raise RefusalError(
            f"{arguments.model} is a GGUF model, which is served as it is. Leave out "
            "--quantization, or quantize the model's Hugging Face checkpoint."
        )
    if model := find_gguf(name, download, revision=arguments.revision, **hub):
        if arguments.tokenizer in (None, arguments.model):
            tokenizer, arguments.tokenizer = model, None
        _redirect_model(arguments, model)
    if arguments.tokenizer and not _has_tokenizer(Path(arguments.tokenizer)):
        tokenizer = find_gguf(
            arguments.tokenizer, download, revision=arguments.tokenizer_revision, **hub
        )
    if tokenizer and not arguments.skip_tokenizer_init:
        from vllm_backend_models.gguf.model import open_model
        from vllm_backend_plugin.weights.gguf_folders import tokenizer_folder

        arguments.tokenizer = str(tokenizer_folder(open_model(tokenizer)))


def _redirect_model(arguments: EngineArgs, path: Path) -> None:
    # The gguf package takes a while to import, which other starts should not pay for.
    from vllm_backend_models.gguf.encoders import classifies
    from vllm_backend_models.gguf.model import open_model
    from vllm_backend_plugin.weights.gguf_folders import model_folder
    from vllm_backend_plugin.weights.sources.gguf.config import adopted_config, own_config
    from vllm_backend_plugin.weights.sources.gguf.pooling import pooling_mode
    from vllm_backend_plugin.weights.sources.gguf.sampling import require_vllm_sampling

    model = open_model(path)
    if source := arguments.hf_config_path:
        if (original := get_hf_file_to_dict("config.json", source, None)) is None:
            raise RefusalError(f"--hf-config-path names {source}, which has no config.json.")
        config = adopted_config(model, original, source)
    else:
        config = own_config(model)
    pools = pooling_mode(model) or classifies(model)
    if arguments.generation_config == "auto" and (arguments.runner == "generate" or not pools):
        require_vllm_sampling(model)

    # Commands that were written for vLLM's own GGUF loader name it in these.
    arguments.quantization = None
    if arguments.load_format == "gguf":
        arguments.load_format = "auto"
    arguments.served_model_name = arguments.served_model_name or arguments.model
    arguments.model, arguments.config_format = str(model_folder(model, config)), "hf"
    arguments.hf_config_path = None


def _has_tokenizer(folder: Path) -> bool:
    return folder.is_dir() and any(folder.glob("tokenizer*"))
