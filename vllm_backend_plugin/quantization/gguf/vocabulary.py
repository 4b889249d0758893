"""The tokens of a GGUF model, and which of them have a role."""

import numpy as np
from gguf import TokenType

from vllm_backend_plugin.quantization.gguf.header import DamagedFileError, Strings
from vllm_backend_plugin.quantization.gguf.model import GgufModel

PREFIX = "tokenizer.ggml."
_ROLES = {
    "bos": "bos",
    "eos": "eos",
    "unk": "unknown",
    "pad": "padding",
    "eot": "eot",
    "eom": "eom",
}
_SENTENCEPIECE_IDS = {"unk": 0, "bos": 1, "eos": 2}
# The converter keeps only one of a model's end tokens, so llama.cpp too knows the rest by sight.
_ENDS = {
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>"),
    *("<end_of_turn>", "<|end|>", "<|return|>", "<|call|>"),
    *("<eos>", "<turn|>", "<|tool_response>", "<|observation|>"),
}


def tokens_and_types(model: GgufModel) -> list[tuple[str, int]]:
    tokens = model.setting(f"{PREFIX}tokens", Strings).read()
    types = model.setting(f"{PREFIX}token_type", np.ndarray, np.full(len(tokens), TokenType.NORMAL))
    if len(types) != len(tokens):
        raise DamagedFileError(model.path, f"it has {len(tokens)} tokens, and {len(types)} types")
    return list(zip(tokens, types.tolist(), strict=True))


def special_ids(model: GgufModel) -> dict[str, int]:
    """Leaves out an id beyond the vocabulary, which some files have for a role that is unused."""
    if f"{PREFIX}tokens" not in model.metadata:
        return {}
    count = model.setting(f"{PREFIX}tokens", Strings).count
    usual = _SENTENCEPIECE_IDS if model.setting(f"{PREFIX}model", str) == "llama" else {}
    ids = {
        role: model.setting(f"{PREFIX}{name}_token_id", int, usual.get(role, -1))
        for role, name in _ROLES.items()
    }
    return {role: index for role, index in ids.items() if 0 <= index < count}


def stop_ids(model: GgufModel) -> list[int]:
    if not (ids := special_ids(model)):
        return []
    ends = {
        token: index
        for index, (token, kind) in enumerate(tokens_and_types(model))
        if token in _ENDS and kind != TokenType.NORMAL
    }
    if "<|return|>" in ends:  # GPT-OSS ends each message with this, and then goes on.
        ends.pop("<|end|>", None)
    named = [ids[role] for role in ("eos", "eot", "eom") if role in ids]
    return list(dict.fromkeys([*named, *ends.values()]))
