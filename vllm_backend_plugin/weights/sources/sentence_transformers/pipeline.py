"""A sentence-transformers pipeline: the steps before the transformer, and those after it."""

from dataclasses import dataclass
from typing import Any

from vllm_backend_errors import RefusalError
from vllm_backend_plugin.weights.sources.sentence_transformers.files import (
    MODULES,
    Module,
    Settings,
    SideFiles,
)
from vllm_backend_plugin.weights.sources.sentence_transformers.modules import (
    LAYERS,
    Pooling,
    build_layer,
)

MODEL_SETTINGS = "config_sentence_transformers.json"
PROMPT_LENGTH = "prompt_length"
"""The key of a request's `extra_kwargs` that tells the pooler how many tokens to leave out."""
SIMILARITIES = "cosine", "dot", "euclidean", "manhattan"
_TRANSFORMER_SETTINGS = [
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
# For each kind of model: its transformer's task, the output that is taken, and that output's name.
_TASKS = {
    "SentenceTransformer": ("feature-extraction", "last_hidden_state", "token_embeddings"),
    "CrossEncoder": ("sequence-classification", "logits", "scores"),
}
_MODEL_ARGUMENTS = "model_args", "model_kwargs"
_TOKENIZER_ARGUMENTS = "tokenizer_args", "processor_kwargs"


@dataclass(frozen=True)
class ChatFormat:
    """Texts go through the model's chat template, and a prompt is then the system's message."""

    structured: bool
    """Whether a message's content is a list of parts, and not a string."""
    options: dict[str, Any]


@dataclass(frozen=True)
class Inputs:
    """How texts become tokens."""

    prompts: dict[str, str]
    default_prompt: str
    max_length: int | None
    tokenizer_max_length: int | None
    """The tokenizer's own limit, which counts only within the model's positions."""
    lower_case: bool
    truncation_side: str
    chat: ChatFormat | None


@dataclass(frozen=True)
class Embedding:
    """How the tokens' states become one vector."""

    pooling: Pooling
    layers: tuple[Module, ...]
    normalizes: bool
    """Whether a Normalize comes last. It is not in `layers`, since a request can turn it off."""
    truncate_dim: int | None
    similarity: str


@dataclass(frozen=True)
class Pipeline:
    inputs: Inputs
    embedding: Embedding | None
    """None for a reranker."""


def pipeline_of(model_config: Any) -> Pipeline | None:
    """Returns the pipeline that was read while vLLM's `ModelConfig` was made, if there is one."""
    return getattr(model_config, "sentence_transformers_pipeline", None)


def model_type(files: SideFiles) -> str:
    settings = files.settings(MODEL_SETTINGS)
    settings.require("model_type", *_TASKS)
    return settings.get("model_type", str, "SentenceTransformer")


def transformer_settings(files: SideFiles) -> Settings:
    return files.settings(next(filter(files.has, _TRANSFORMER_SETTINGS), _TRANSFORMER_SETTINGS[0]))


def read_pipeline(files: SideFiles) -> Pipeline:
    """Reads the pipeline, and refuses by name any module or setting that would not be obeyed."""
    kind, settings = model_type(files), files.settings(MODEL_SETTINGS)
    modules = following_modules(files)
    if files.has("adapter_config.json"):
        raise files.unsupported("adapter_config.json", "an adapter that is not merged")
    _check_transformer(transformer := transformer_settings(files), *_TASKS[kind])
    inputs = _read_inputs(files, settings, transformer)
    if kind == "SentenceTransformer":
        return Pipeline(inputs, _read_embedding(files, settings, modules))
    if modules:
        raise files.unsupported(MODULES, f"a reranker with a {modules[0].kind} module")
    if inputs.chat and inputs.default_prompt:
        raise files.unsupported(MODEL_SETTINGS, "a default prompt in a reranker's chat template")
    return Pipeline(inputs, None)


def plain_reranker(files: SideFiles) -> Pipeline:
    """Returns the pipeline of a reranker that lists no modules, from its tokenizer's settings."""
    nothing = Settings(files, MODULES, {})
    return Pipeline(_read_inputs(files, nothing, nothing), None)


def following_modules(files: SideFiles) -> list[Module]:
    """Returns the modules after the transformer, and refuses any of an unknown kind."""
    modules = [each for each in files.modules() if each.kind != "Dropout"]
    for index, module in enumerate(modules):
        if module.kind == "LogitScore":
            raise RefusalError(
                f"{files.model}/{MODULES} scores with a LogitScore module, which vLLM must be told "
                "of. Give it the --hf-overrides that docs/embeddings.md shows for Qwen3-Reranker."
            )
        if module.kind not in (("Pooling", *LAYERS) if index else ("Transformer",)):
            raise files.unsupported(MODULES, f"{module.kind} as module {index}")
    if modules and modules[0].file("config.json") != "config.json":
        raise RefusalError(
            f"{files.model}/{MODULES} keeps the transformer in {modules[0].path}, where vLLM does "
            "not look. Load the model with sentence-transformers, save it, and serve that copy."
        )
    return modules[1:]


def _read_embedding(files: SideFiles, settings: Settings, modules: list[Module]) -> Embedding:
    kinds = [each.kind for each in modules]
    if kinds[:1] != ["Pooling"] or "Pooling" in kinds[1:]:
        order = ", ".join(["Transformer", *kinds])
        raise files.unsupported(MODULES, f"{order}, and not one Pooling after the Transformer")
    pooling, *layers = modules
    for layer in layers:
        build_layer(files, layer)
    normalizes = kinds[-1] == "Normalize"
    settings.require("similarity_fn_name", *SIMILARITIES)
    return Embedding(
        Pooling.read(files, pooling),
        tuple(layers[:-1] if normalizes else layers),
        normalizes,
        settings.get("truncate_dim", int),
        settings.get("similarity_fn_name", str, "cosine"),
    )


def _read_inputs(files: SideFiles, model: Settings, settings: Settings) -> Inputs:
    processing, modalities = map(settings.section, ("processing_kwargs", "modality_config"))
    arguments = settings.section(*_TOKENIZER_ARGUMENTS)
    tokenizer = files.settings("tokenizer_config.json")

    given = model.section("prompts")
    prompts = {"query": "", "document": ""} | {key: given.get(key, str, "") for key in given.values}
    if (default := model.get("default_prompt_name", str)) not in (None, *prompts):
        raise model.bad("default_prompt_name")
    chat = ChatFormat(
        modalities.section("message").get("format", str) == "structured",
        processing.section("chat_template").values,
    )
    limit = tokenizer.values.get("model_max_length")
    return Inputs(
        prompts=prompts,
        default_prompt=prompts.get(default, ""),
        max_length=processing.section("text").get("max_length", int)
        or arguments.get("model_max_length", int)
        or settings.get("max_seq_length", int),
        tokenizer_max_length=limit if isinstance(limit, int) else None,
        lower_case=settings.get("do_lower_case", bool, False),
        truncation_side=arguments.get("truncation_side", str)
        or tokenizer.get("truncation_side", str, "right"),
        chat=chat if "message" in modalities.values else None,
    )


def _check_transformer(settings: Settings, task: str, output: str, name: str) -> None:
    settings.require_only(
        *("max_seq_length", "do_lower_case", "processing_kwargs", *_TOKENIZER_ARGUMENTS),
        *("transformer_task", "modality_config", "module_output_name", *_MODEL_ARGUMENTS),
        *("unpad_inputs", "backend"),  # These change only how fast it runs.
    )
    settings.require("transformer_task", task)
    settings.require("module_output_name", name)
    text = settings.section("modality_config").section("text", "message")
    text.require("method", "forward")
    text.require("method_output_name", output)

    processing = settings.section("processing_kwargs")
    processing.require_only("text", "chat_template")
    processing.section("text").require_only("max_length")
    for key in "max_length", "truncation", "padding", "tokenize", "tools", "chat_template":
        if task == "feature-extraction":  # For a reranker, vLLM reads and checks these.
            processing.section("chat_template").require(key)
    arguments = settings.section(*_TOKENIZER_ARGUMENTS)
    arguments.require_only(
        "model_max_length", "truncation_side", "padding_side", "trust_remote_code"
    )
    arguments.require("truncation_side", "left", "right")
    settings.section(*_MODEL_ARGUMENTS).require_only(
        "dtype", "torch_dtype", "attn_implementation", "trust_remote_code"
    )
