"""Writes a GGUF model's tokenizer and chat templates as the files that transformers reads.

Its own conversion takes an unknown way of cutting words for GPT-2's, and so splits SmolLM's digits
wrongly. It also ignores whole words, and a file's choice of a leading space.
"""

import json
import re
from pathlib import Path
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing
from transformers.tokenization_utils_base import generate_merges
from vllm.logger import init_logger

from vllm_backend_errors import RefusalError
from vllm_backend_models.gguf.encoders import type_count
from vllm_backend_models.gguf.header import DamagedFileError, Strings
from vllm_backend_models.gguf.model import GgufModel
from vllm_backend_plugin.weights.sources.gguf.chat_templates import chat_templates
from vllm_backend_plugin.weights.sources.gguf.encoder_tokenizers import unigram, word_piece
from vllm_backend_plugin.weights.sources.gguf.pooling import RERANK_TEMPLATE
from vllm_backend_plugin.weights.sources.gguf.splitting import SPLITTINGS
from vllm_backend_plugin.weights.sources.gguf.vocabulary import (
    PREFIX,
    SPACE,
    Entries,
    special_ids,
    token_scores,
    tokens_and_types,
)

logger = init_logger(f"vllm.{__name__}")

_SPECIAL = TokenType.CONTROL, TokenType.UNKNOWN
_KEEP_SPACE_IN_PHI3 = "<unk>", "<s>", "<|endoftext|>"

Merges = list[tuple[str, str]]


def write_tokenizer(model: GgufModel, folder: Path, roles: dict[str, str] | None = None) -> None:
    """`roles` names further special tokens, which a processor of images asks for."""
    kind = model.setting(f"{PREFIX}model", str, "none")
    builders = {"gpt2": _byte_level, "llama": _sentencepiece, "gemma4": _sentencepiece_from_merges}
    builders |= {"bert": word_piece, "t5": unigram}
    if kind not in builders:
        raise _refusal(model, f"the tokenizer {kind}")
    entries = tokens_and_types(model)
    named = {role: (entries[index][0], index) for role, index in special_ids(model).items()}
    while entries and entries[-1][1] == TokenType.UNUSED:  # The converter pads the vocabulary.
        entries.pop()
    tokenizer, adds_bos = builders[kind](model, entries)
    if steps := kind != "bert" and _normalizers(model):  # WordPiece has applied them.
        own = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
        tokenizer.normalizer = normalizers.Sequence(steps + own)
    tokenizer.add_tokens(_added_tokens(entries, kind == "llama" and model.architecture == "phi3"))

    # Gemma4 cannot do without its BOS, whatever its early files say.
    adds_bos = model.setting(f"{PREFIX}add_bos_token", bool, adds_bos) or kind == "gemma4"
    before = ["bos"] if adds_bos and "bos" in named else []
    after = ["eos"] if model.setting(f"{PREFIX}add_eos_token", bool, False) else []
    after = [role for role in (["sep"] if kind == "bert" else after) if role in named]
    tokenizer.post_processor = TemplateProcessing(
        single=[*before, "$A", *after],
        pair=[*before, "$A", *after, *_second_text(model, before, after)],
        special_tokens=[
            {"id": role, "tokens": [named[role][0]], "ids": [named[role][1]]}
            for role in before + after
        ],
    )
    config: dict[str, Any] = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": model.setting(f"{PREFIX}clean_spaces", bool, False),
        "chat_template": _rerank_template(model) or chat_templates(model, adds_bos=bool(before)),
        **{f"{x}_token": named[x][0] for x in ("bos", "eos", "unk", "pad") if x in named},
    }
    if roles:
        config["extra_special_tokens"] = roles
    if type_count(model) > 1:
        config["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    (folder / "tokenizer.json").write_text(tokenizer.to_str(), encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2))
    # vLLM wants a config here. With some model types, transformers would swap the tokenizer.
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"}))


def _second_text(model: GgufModel, before: list[str], after: list[str]) -> list[str]:
    """Gives the end of a pair's template."""
    if type_count(model) > 1:  # BERT
        return [f"{each}:1" for each in ("$B", *after)]
    if type_count(model):  # RoBERTa
        return [*after, "$B", *after]
    return ["$B", *after] if model.architecture.endswith("bert") else [*before, "$B:1", *after]


def _rerank_template(model: GgufModel) -> list[dict[str, str]] | None:
    """Turns a reranker's text, with its places for a query and a document, into Jinja."""
    if not (text := model.setting(RERANK_TEMPLATE, str, "")):
        return None
    pieces = [
        f"(messages | selectattr('role', 'eq', '{piece}') | first).content"
        if index % 2
        else json.dumps(piece, ensure_ascii=False)
        for index, piece in enumerate(re.split(r"\{(query|document)\}", text))
    ]
    return [{"name": "rerank", "template": "".join(f"{{{{ {each} }}}}" for each in pieces)}]


def _byte_level(model: GgufModel, entries: Entries) -> tuple[Tokenizer, bool]:
    """Builds a byte-level BPE tokenizer, and tells whether it adds BOS by default."""
    name = "gpt-2" if _is_misnamed_granite(model) else model.setting(f"{PREFIX}pre", str, "default")
    if not (splitting := SPLITTINGS.get(name)):
        raise _refusal(model, f"the pre-tokenizer {name}")
    if name == "default":
        logger.warning(
            "%s does not say how its text is cut into words, so it is cut in llama.cpp's default "
            "way, which may spoil the answers. Name the original model in --tokenizer.",
            model.path.name,
        )
    merges = _merges(model, vocabulary := _ids(entries))
    # SmolLM3 prefers whole words, though the converter gives it the name of one that does not.
    whole = splitting.prefers_whole_words or model.architecture == "smollm3"
    tokenizer = Tokenizer(BPE(vocabulary, merges, ignore_merges=whole))
    if splitting.composes_unicode and f"{PREFIX}normalizer.nfc" not in model.metadata:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer, splitting.adds_bos


def _is_misnamed_granite(model: GgufModel) -> bool:
    """Detects Granite 3.1 to 3.3 by their context. Despite `refact`, they do not split digits."""
    return (
        model.architecture in ("granite", "granitemoe")
        and model.setting(f"{PREFIX}pre", str, "") == "refact"
        and model.setting(f"{model.architecture}.context_length", int) >= 1 << 17
    )


def _normalizers(model: GgufModel) -> list[normalizers.Normalizer]:
    steps: dict[str, list[normalizers.Normalizer]] = {
        "normalizer.nfc": [normalizers.NFC()],
        "normalizer.strip_accents": [normalizers.NFD(), normalizers.StripAccents()],
        "normalizer.lowercase": [normalizers.Lowercase()],
        "remove_extra_whitespaces": [normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), "")],
    }
    return [
        step for key in steps if model.setting(PREFIX + key, bool, False) for step in steps[key]
    ]


def _sentencepiece(model: GgufModel, entries: Entries) -> tuple[Tokenizer, bool]:
    scores = token_scores(model, len(entries))
    pieces = {
        token: score
        for (token, kind), score in zip(entries, scores, strict=False)
        if kind == TokenType.NORMAL
    }
    vocabulary = _ids(entries)
    if len(set(pieces.values())) == 1:  # It was made from a tokenizer.json, which has no scores.
        pieces = {token: -vocabulary[token] for token in pieces}
    merges = generate_merges({token: vocabulary[token] for token in pieces}, pieces)
    return _character_bpe(model, entries, merges, usual_prefix=True), True


def _sentencepiece_from_merges(model: GgufModel, entries: Entries) -> tuple[Tokenizer, bool]:
    """Builds a SentencePiece BPE tokenizer from a file that lists merges in place of scores."""
    return _character_bpe(model, entries, _merges(model, _ids(entries)), usual_prefix=False), True


def _character_bpe(
    model: GgufModel, entries: Entries, merges: Merges, usual_prefix: bool
) -> Tokenizer:
    unknown = next((token for token, kind in entries if kind == TokenType.UNKNOWN), None)
    tokenizer = Tokenizer(
        BPE(_ids(entries), merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    has_prefix = model.setting(f"{PREFIX}add_space_prefix", bool, usual_prefix)
    if has_prefix and model.architecture == "phi3":
        # Each stretch of its text gets a prefix, even before a space.
        steps = [normalizers.Prepend(SPACE), normalizers.Replace(" ", SPACE)]
        tokenizer.normalizer = normalizers.Sequence(steps)
    else:
        usual = "first" if has_prefix else "never"
        scheme = model.setting(key := f"{PREFIX}metaspace.prepend_scheme", str, usual)
        if scheme not in ("never", "first", "always"):
            raise model.invalid(key, "never, first or always")
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, scheme, split=False)
    restoring = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*restoring, *[decoders.Strip(" ", 1)] * has_prefix])
    return tokenizer


def _merges(model: GgufModel, vocabulary: dict[str, int]) -> Merges:
    merges = []
    for merge in model.setting(f"{PREFIX}merges", Strings).read():
        left, _, right = merge.partition(" ")
        if not (left in vocabulary and right in vocabulary and left + right in vocabulary):
            raise DamagedFileError(model.path, f"its merge {merge!r} is not of its tokens")
        merges.append((left, right))
    return merges


def _ids(entries: Entries) -> dict[str, int]:
    return {token: index for index, (token, _) in enumerate(entries)}


def _added_tokens(entries: Entries, take_following_space: bool) -> list[AddedToken]:
    """Lists the added tokens, which are matched before the text is split into words."""
    return [
        AddedToken(
            token,
            special=kind in _SPECIAL,
            normalized=False,
            rstrip=take_following_space and token not in _KEEP_SPACE_IN_PHI3,
        )
        for token, kind in entries
        if kind in (*_SPECIAL, TokenType.USER_DEFINED)
    ]


def _refusal(model: GgufModel, what: str) -> RefusalError:
    return RefusalError(
        f"{model.path} needs {what}, which vllm-backend-plugin cannot build. Name the original "
        "model in --tokenizer."
    )
