"""Builds the tokenizers of BERT and XLM-RoBERTa from a GGUF model's vocabulary."""

import numpy as np
from gguf import TokenType
from tokenizers import Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import Unigram, WordPiece

from vllm_backend_models.gguf.header import DamagedFileError
from vllm_backend_models.gguf.model import GgufModel
from vllm_backend_plugin.weights.sources.gguf.vocabulary import (
    PREFIX,
    SPACE,
    Entries,
    special_ids,
    token_scores,
)


def word_piece(model: GgufModel, entries: Entries) -> tuple[Tokenizer, bool]:
    vocabulary = {token: index for index, (token, _) in enumerate(entries)}
    tokenizer = Tokenizer(WordPiece(vocabulary, unk_token=entries[_unknown(model)][0]))
    # Early files do not say, but only a model that keeps the case has capitals among its tokens.
    lowers = model.setting(f"{PREFIX}normalizer.lowercase", bool, "A" not in vocabulary)
    strips = model.setting(f"{PREFIX}normalizer.strip_accents", bool, lowers)
    tokenizer.normalizer = normalizers.BertNormalizer(strip_accents=strips, lowercase=lowers)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer, True


def unigram(model: GgufModel, entries: Entries) -> tuple[Tokenizer, bool]:
    scores = zip(entries, token_scores(model, len(entries)), strict=False)
    pieces = [(token, score) for (token, _), score in scores]
    has_bytes = any(kind == TokenType.BYTE for _, kind in entries)
    tokenizer = Tokenizer(Unigram(pieces, _unknown(model), has_bytes))
    if (key := f"{PREFIX}precompiled_charsmap") in model.metadata:
        try:
            tokenizer.normalizer = normalizers.Precompiled(model.setting(key, np.ndarray).tobytes())
        except Exception:  # The library has no class of its own for this.
            raise DamagedFileError(model.path, f"its {key} cannot be read") from None
    # In llama.cpp, either of these gives every word a space, also the first.
    keys = "add_space_prefix", "remove_extra_whitespaces"
    has_prefix = any(model.setting(PREFIX + each, bool, False) for each in keys)
    scheme = "always" if has_prefix else "never"
    words = [pre_tokenizers.WhitespaceSplit()] if has_prefix else []
    marking = pre_tokenizers.Metaspace(SPACE, scheme)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*words, marking])
    tokenizer.decoder = decoders.Metaspace(SPACE, scheme)
    return tokenizer, False


def _unknown(model: GgufModel) -> int:
    if (index := special_ids(model).get("unk")) is None:
        raise DamagedFileError(model.path, "it has no token for what is unknown")
    return index
