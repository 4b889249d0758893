"""The tokens of a GGUF model, and which of them have a role."""

from collections import Counter

from gguf import TokenType

from vllm_backend_models.gguf.header import DamagedFileError, Strings
from vllm_backend_models.gguf.model import GgufModel

PREFIX = "tokenizer.ggml."
_ROLES = {
    "bos": "bos",
    "eos": "eos",
    "unk": "unknown",
    "pad": "padding",
    "eot": "eot",
    "eom": "eom",
    **{role: role for role in ("fim_pad", "fim_rep", "fim_sep")},
}
_ENDING_ROLES = "eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"
_SENTENCEPIECE_IDS = {"unk": 0, "bos": 1, "eos": 2}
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


def tokens_and_types(model: GgufModel) -> list[tuple[str, int]]:
    """Lists each token with its type. End tokens become control tokens, whatever the file says."""
    stored = model.setting(f"{PREFIX}tokens", Strings).read()
    tokens = [token or f"[EMPTY_{index}]" for index, token in enumerate(stored)]
    types = model.integers(f"{PREFIX}token_type", [TokenType.NORMAL] * len(tokens))
    if len(types) != len(tokens):
        raise DamagedFileError(model.path, f"it has {len(tokens)} tokens, and {len(types)} types")
    if len(set(tokens)) < len(tokens):
        ((repeated, _),) = Counter(tokens).most_common(1)
        raise DamagedFileError(model.path, f"it has the token {repeated!r} twice")
    return [
        (token, TokenType.CONTROL if token in _END_TOKENS and kind == TokenType.NORMAL else kind)
        for token, kind in zip(tokens, types, strict=True)
    ]


def special_ids(model: GgufModel) -> dict[str, int]:
    """Returns each role's token id, but for ids out of range, which mark a role as unused."""
    if not (count := _token_count(model)):
        return {}
    usual = _SENTENCEPIECE_IDS if model.setting(f"{PREFIX}model", str) == "llama" else {}
    ids = {
        role: model.setting(f"{PREFIX}{name}_token_id", int, usual.get(role, -1))
        for role, name in _ROLES.items()
    }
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
