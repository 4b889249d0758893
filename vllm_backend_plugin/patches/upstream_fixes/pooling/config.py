"""Reads sentence-transformers' files as vLLM makes its `ModelConfig`, and fits that to them."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from typing import Any

from torch import nn
from vllm.config import PoolerConfig

from vllm_backend_errors import RefusalError
from vllm_backend_plugin.patching import Method, PatchSet
from vllm_backend_plugin.weights.sources.sentence_transformers.files import (
    IGNORE,
    MODULES,
    Settings,
    SideFiles,
)
from vllm_backend_plugin.weights.sources.sentence_transformers.modules import activation
from vllm_backend_plugin.weights.sources.sentence_transformers.pipeline import (
    MODEL_SETTINGS,
    Embedding,
    Inputs,
    following_modules,
    model_type,
    plain_reranker,
    read_pipeline,
    transformer_settings,
)

SIDE_FILE_PATCHES = PatchSet(
    "vLLM reads only some of sentence-transformers' modules and settings, and passes over the rest."
)
_OWNER = "vllm.config.ModelConfig"
_MODES_BY_TYPE = {"CLS": "cls", "LAST": "lasttoken", "MEAN": "mean"}


@contextmanager
def naming_unserved_modules(model: str, revision: str | None) -> Iterator[None]:
    """Names the faults that vLLM meets before any patch here reads the files.

    A model that begins with no transformer has no config, which is all that vLLM would say.
    """
    try:
        yield
    except ValueError:
        files = SideFiles(model, revision)
        if files.can_read(MODULES):
            transformer_settings(files)
            for first in files.modules()[:1]:
                if first.path or first.kind in ("Router", "Asym", "StaticEmbedding"):
                    following_modules(files)
        raise


@SIDE_FILE_PATCHES.wraps(f"{_OWNER}._get_runner_type")
def _choose_runner(
    original: Method, self: Any, architectures: list[str], runner: str, convert: str
) -> str:
    if runner in ("auto", "pooling"):
        files = SideFiles(self.model, self.revision)
        for module in files.modules():
            if module.kind == "Pooling":
                files.settings(module.file("config.json"))  # vLLM would not name a broken one.
                runner = "pooling"
    return original(self, architectures, runner, convert)


@SIDE_FILE_PATCHES.wraps(f"{_OWNER}._get_convert_type")
def _apply_side_files(
    original: Method, self: Any, architectures: list[str], runner_type: str, convert: str
) -> str:
    """Applies sentence-transformers' files, just before vLLM settles the pooling and context."""
    convert = original(self, architectures, runner_type, convert)
    if runner_type != "pooling" or getattr(self.hf_config, IGNORE, False):
        return convert
    info, architecture = self.registry.inspect_model_cls(architectures, self)
    # vLLM has classes of its own for these, or the user has told it how to score.
    special = info.score_type == "late-interaction" or "Splade" in architecture
    if special or getattr(self.hf_config, "classifier_from_token", None):
        return convert
    files = SideFiles(self.model, self.revision)
    classifies = convert == "classify" or info.score_type == "cross-encoder"
    kind = model_type(files) if files.modules() else None
    pipeline = None
    if kind == ("CrossEncoder" if classifies else "SentenceTransformer"):
        pipeline = read_pipeline(files)
    elif kind == "CrossEncoder":
        read_pipeline(files)  # It is not served as a reranker, maybe for modules that we lack.
    elif classifies and self.hf_config.num_labels == 1:
        pipeline = plain_reranker(files)
    if pipeline:
        _apply_max_length(self, pipeline.inputs)
        if pipeline.embedding:
            pipeline = replace(pipeline, embedding=_apply_pooling(self, pipeline.embedding))
        self.sentence_transformers_pipeline = pipeline
    if classifies:
        _apply_activation(self, files, is_cross_encoder=kind == "CrossEncoder")
    return convert


def _apply_max_length(model: Any, inputs: Inputs) -> None:
    """Passes the maximum length on to vLLM, but not lower-casing, which spoils special tokens."""
    length, limit = inputs.max_length, inputs.tokenizer_max_length
    positions = getattr(model.hf_text_config, "max_position_embeddings", 0)
    if not length and limit and limit < positions and model.max_model_len in (None, -1):
        length = limit
    model.encoder_config = {"max_seq_length": length} if length else None


def _apply_pooling(model: Any, embedding: Embedding) -> Embedding:
    """Fills in vLLM's pooler config from the checkpoint. --pooler-config takes precedence."""
    # A copy, or a second model with the user's object would take our choices for theirs.
    config = model.pooler_config = copy(model.pooler_config) or PoolerConfig()
    pooling = embedding.pooling
    if config.seq_pooling_type:
        pooling = replace(pooling, modes=(_MODES_BY_TYPE[config.seq_pooling_type],))
    # For a mode that vLLM lacks, MEAN tells it that every token's state is needed.
    types = (name for name, mode in _MODES_BY_TYPE.items() if pooling.modes == (mode,))
    config.seq_pooling_type = next(types, "MEAN")
    if config.use_activation is None:
        config.use_activation = embedding.normalizes
    if config.enable_chunked_processing and not pooling.include_prompt:
        raise RefusalError(
            f"{model.model} leaves its prompt out of the pooling, and only a text's first chunk "
            "has the prompt. Leave enable_chunked_processing out of --pooler-config."
        )
    return replace(embedding, pooling=pooling)


def _apply_activation(model: Any, files: SideFiles, is_cross_encoder: bool) -> None:
    """Sets the scores' activation. vLLM prefers `problem_type`, and takes a sigmoid for softmax."""
    config, older_key = model.hf_config, "sbert_ce_default_activation_function"
    if isinstance(model.hf_overrides, dict) and "problem_type" in model.hf_overrides:
        return
    # vLLM has already copied the activation in MODEL_SETTINGS to the older key.
    name = (getattr(config, "sentence_transformers", None) or {}).get("activation_fn")
    name = name or getattr(config, older_key, None)
    file = MODEL_SETTINGS if is_cross_encoder else "config.json"
    chosen = activation(Settings(files, file, {"activation_fn": name}), "activation_fn")
    if chosen is None and is_cross_encoder:
        chosen = nn.Sigmoid if config.num_labels == 1 else nn.Identity
    if chosen:
        config.problem_type = "multi_label_classification" if chosen is nn.Sigmoid else None
        config.sentence_transformers = {"activation_fn": f"{chosen.__module__}.{chosen.__name__}"}
