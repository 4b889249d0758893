"""The tokens of a GGUF model, and which of them have a role."""

from collections import Counter

import numpy as np
from gguf import TokenType

from vllm_backend_models.gguf.header import DamagedFileError, Strings
from vllm_backend_models.gguf.model import GgufModel

Entries = list[tuple[str, int]]

PREFIX, SPACE = "tokenizer.ggml.", "\u2581"
_ROLES = {
    "bos": "bos",
    "eos": "eos",
    "unk": "unknown",
    "pad": "padding",
    "sep": "seperator",
    **{role: role for role in ("mask", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")},
}
_ENDING_ROLES = "eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"
_USUAL_IDS = {
    "llama": {"unk": 0, "bos": 1, "eos": 2},
    "t5": {"pad": 0, "eos": 1, "unk": 2},
    "bert": {"pad": 0, "unk": 100, "bos": 101, "sep": 102, "mask": 103},
}
_BERT_TOKENS = {"pad": "[PAD]", "unk": "[UNK]", "bos": "[CLS]", "sep": "[SEP]", "mask": "[MASK]"}
# The converter keeps only one of a model's end tokens, so llama.cpp too knows the rest by sight.
_END_TOKENS = {
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>"),
    *("<end_of_turn>", "<|end|>", "<|return|>", "<|call|>"),
    *("<eos>", "<turn|>", "<|tool_response>", "<|observation|>"),
    *("<|eot|>", "<|flush|>", "<|calls|>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "[e~["),
    *("<end_of_utterance>", "<\uff5cend\u2581of\u2581sentence\uff5c>", "<|ifm|im_end|>"),
    # Models of code go on to another file after these.
    *("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]", "<|file_sep|>"),
    *("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
}
# For Qwen and Gemma it is a tag of HTML, so it ends a reply only where it is a control token.
_END_OR_TAG = "</s>"


def _token_count(model: GgufModel) -> int:
    key = f"{PREFIX}tokens"
    return model.setting(key, Strings).count if key in model.metadata else 0


def tokens_and_types(model: GgufModel) -> Entries:
    """Lists each token with its type. End tokens become control tokens, whatever the file says."""
    stored = model.setting(f"{PREFIX}tokens", Strings).read()
    tokens = [token or f"[EMPTY_{index}]" for index, token in enumerate(stored)]
    types = model.integers(f"{PREFIX}token_type", [TokenType.NORMAL] * len(tokens))
    if len(types) != len(tokens):
        raise DamagedFileError(model.path, f"it has {len(tokens)} tokens, and {len(types)} types")
    if model.setting(f"{PREFIX}model", str, "") == "bert":
        tokens = list(map(_as_word_piece, tokens, types))
        roles = set(special_ids(model).values())
        types = [TokenType.CONTROL if index in roles else x for index, x in enumerate(types)]
    if len(set(tokens)) < len(tokens):
        ((repeated, _),) = Counter(tokens).most_common(1)
        raise DamagedFileError(model.path, f"it has the token {repeated!r} twice")
    return [
        (token, TokenType.CONTROL if token in _END_TOKENS and kind == TokenType.NORMAL else kind)
        for token, kind in zip(tokens, types, strict=True)
    ]


def _as_word_piece(token: str, kind: int) -> str:
    """The converter marks the starts of words, where WordPiece marks what continues one."""
    if token.startswith(SPACE):
        return token[1:]
    is_control = kind == TokenType.CONTROL or (token.startswith("[") and token.endswith("]"))
    return token if is_control else f"##{token}"


def token_scores(model: GgufModel, count: int) -> list[float]:
    scores = model.setting(f"{PREFIX}scores", np.ndarray, np.zeros(count))
    if len(scores) < count or np.isnan(scores).any():
        raise DamagedFileError(model.path, "some of its tokens have no score")
    return scores.tolist()


def special_ids(model: GgufModel) -> dict[str, int]:
    """Returns each role's token id, but for ids out of range, which mark a role as unused."""
    if not (count := _token_count(model)):
        return {}
    usual = _USUAL_IDS.get(kind := model.setting(f"{PREFIX}model", str), {})
    ids = {
        role: model.setting(f"{PREFIX}{name}_token_id", int, usual.get(role, -1))
        for role, name in _ROLES.items()
    }
    if kind == "bert" and f"{PREFIX}add_bos_token" not in model.metadata:
        # An early file has no BOS, or that of config.json, which need not be [CLS].
        tokens = model.setting(f"{PREFIX}tokens", Strings).read()
        ids |= {role: tokens.index(x) for role, x in _BERT_TOKENS.items() if x in tokens}
    return {role: index for role, index in ids.items() if 0 <= index < count}


def stop_ids(model: GgufModel) -> list[int]:
    if not _token_count(model):
        return []
    ends = {
        token: index
        for index, (token, kind) in enumerate(tokens_and_types(model))
        if token in _END_TOKENS or (token == _END_OR_TAG and kind == TokenType.CONTROL)
    }
    if ends.keys() & {"<|return|>", "<|flush|>"}:  # GPT-OSS and Solar go on after each message.
        ends.pop("<|end|>", None)
    ids = special_ids(model)
    named = [ids[role] for role in _ENDING_ROLES if role in ids]
    return list(dict.fromkeys([*named, *ends.values()]))
