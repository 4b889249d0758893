"""Joins a GGUF model and its projector into the image model that they were converted from."""

import json
import re
from dataclasses import dataclass

from tokenizers import Tokenizer
from tokenizers.models import BPE
from vllm.logger import init_logger

from vllm_backend_errors import RefusalError
from vllm_backend_models.gguf.header import DamagedFileError, Strings
from vllm_backend_models.gguf.model import GgufModel
from vllm_backend_models.gguf.parameters import Parameters
from vllm_backend_models.gguf.settings import Config, ModelSettings
from vllm_backend_plugin.weights.sources.gguf.config import quantization_config
from vllm_backend_plugin.weights.sources.gguf.projectors import (
    ForeignProjectorError,
    projector_of,
    projector_parameters,
    require_fit,
)
from vllm_backend_plugin.weights.sources.gguf.shapes import weightless_model
from vllm_backend_plugin.weights.sources.gguf.tensors import original_parameters
from vllm_backend_plugin.weights.sources.gguf.vocabulary import PREFIX

logger = init_logger(f"vllm.{__name__}")

_TEXT = re.compile(r"lm_head\.|model\.(language|text)_model\.")
_OPTIONAL_PARENTS = re.compile(r"^model\.|(?<=vision_tower\.)vision_model\.")
"""vLLM and transformers do not agree on these parts of a name."""


@dataclass(frozen=True)
class ImageModel:
    projector: GgufModel
    config: Config
    processor: Config
    tokens: dict[str, str]
    """The special tokens, by the names under which the processor asks the tokenizer for them."""

    def files(self) -> dict[str, Config]:
        """Gives the JSON files of the model's folder.

        To learn a processor's options, vLLM first builds one on that folder's own tokenizer, and
        throws it away. For that the special tokens are enough.
        """
        tokenizer = Tokenizer(BPE())
        tokenizer.add_special_tokens(list(self.tokens.values()))
        return {
            "config.json": self.config,
            "processor_config.json": self.processor,
            "tokenizer.json": json.loads(tokenizer.to_str()),
            "tokenizer_config.json": {
                "tokenizer_class": "PreTrainedTokenizerFast",
                "extra_special_tokens": self.tokens,
            },
        }


def image_model(
    model: GgufModel, file: GgufModel, text: Config, original: Config | None = None
) -> ImageModel:
    """`text` is the model's config. The `original` model's says more of its encoder."""
    require_fit(file, model)
    projector, settings, own = projector_of(file), ModelSettings(file), ModelSettings(model)
    kind, tokens = projector.classes[model.architecture], _tokens(model, file)
    parameters = projector_parameters(file)
    text = {key: value for key, value in text.items() if key != "quantization_config"}
    text |= projector.text_config(text, own)
    if kind.text_type:
        text["model_type"] = kind.text_type
        del text["architectures"]
    config = {
        "architectures": [kind.name],
        "model_type": kind.model_type,
        "text_config": text,
        **{key: text[key] for key in ("dtype", "tie_word_embeddings")},
        **projector.config(settings, {role: index for role, (_, index) in tokens.items()}),
    }
    config["vision_config"] |= (original_vision := (original or {}).get("vision_config") or {})
    processor = projector.processor(settings)
    if fault := _shape_fault(config, parameters):
        if original_vision:
            raise RefusalError(
                f"The config in --hf-config-path does not fit {file.path}: {fault}. Name the model "
                "that the file was made from."
            )
        raise DamagedFileError(file.path, fault)
    config |= quantization_config(model, Parameters(original_parameters(model) | parameters))
    if assumptions := own.assumptions + settings.assumptions:
        logger.info("For %s, it is assumed that %s.", file.path.name, "; ".join(assumptions))
    names = {f"{role}_token": token for role, (token, _) in tokens.items()}
    return ImageModel(file, config, processor, names)


def _tokens(model: GgufModel, file: GgufModel) -> dict[str, tuple[str, int]]:
    """Returns each role's token and its id."""
    stored = model.setting(f"{PREFIX}tokens", Strings).read()
    ids, found = {token: index for index, token in enumerate(stored)}, {}
    for role, candidates in projector_of(file).tokens.items():
        if (token := next(filter(ids.__contains__, candidates), None)) is None:
            raise ForeignProjectorError(file, model, f"the model has no token {candidates[0]}")
        found[role] = token, ids[token]
    return found


def _shape_fault(config: Config, parameters: Parameters) -> str | None:
    """Says where the projector first differs from transformers' model of that config."""
    if isinstance(weightless := weightless_model(config), str):
        return weightless
    unchecked = {_OPTIONAL_PARENTS.sub("", name): each for name, each in parameters.items()}
    for name, wanted in weightless.state_dict().items():
        if _TEXT.match(name):
            continue
        if not (found := unchecked.pop(_OPTIONAL_PARENTS.sub("", name), None)):
            return f"there is no tensor for {name}"
        if found.shape != wanted.shape:
            return f"the shape of {found.stored.name} is {[*found.shape]}, not {[*wanted.shape]}"
    return next((f"there is no place for {each.stored.name}" for each in unchecked.values()), None)
