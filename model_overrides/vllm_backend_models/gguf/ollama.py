"""Translates a header that Ollama's converter wrote into llama.cpp's dialect.

Nothing marks such a file, so each rule looks for Ollama's own spelling, and leaves others alone.
"""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from gguf import TokenType

from vllm_backend_models.gguf.header import StoredTensor, Strings

Metadata = dict[str, Any]
Tensors = dict[str, StoredTensor]

_TOKENIZER = "tokenizer.ggml."
# Ollama keeps the encoders of images and sounds, and Qwen3.5's drafting head, in the model's file.
_OTHER_TENSORS = "v.", "a.", "mm.", "model.vision_tower.", "mtp."
_OTHER_SETTINGS = "vision.", "audio.", "mm.", "vision_", "image_token_", "spatial_merge_size"
_RENAMED_SETTINGS = {
    "norm_top_k_prob": "expert_weights_norm",
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
# Ollama writes these where the checkpoint has no such setting, or has the usual value.
_UNSET = {
    "rope.scaling.type": ("", "default"),
    "rope.scaling.original_context_length": (0,),
    "rope.scaling.beta_fast": (0,),
    "rope.scaling.beta_slow": (0,),
    "rope.scaling.mscale": (1,),
    "rope.scaling.extrapolation_factor": (1,),
    "ssm.v_head_reordered": (True,),
    "normalize_embeddings": (True,),
}
# Text has the same position in all the sections of a rotary.
_SECTIONS = "mrope_sections", "rope.mrope_section", "rope.mrope_interleaved"
_LLAMA3_TOKENS = 128_256
_GEMMA3_1B_LAYERS, _LARGER_GEMMA3_LAYERS = 26, (34, 48, 62)


@dataclass
class _Header:
    architecture: str
    settings: Metadata
    """The architecture's own, without its name before them."""
    tokenizer: Metadata
    tensors: Tensors
    stored_keys: Collection[str]
    """The names of the settings as the file has them."""

    def rename_tensors(self, pattern: str, replacement: str) -> None:
        renamed = {re.sub(pattern, replacement, name): x for name, x in self.tensors.items()}
        self.tensors = {name: replace(each, name=name) for name, each in renamed.items()}

    def take_rows(self, key: str, module: str) -> None:
        """Sets a size to the number of rows that a module has in the first layer."""
        if (tensor := self.tensors.get(f"blk.0.{module}.weight")) and len(tensor.shape) > 1:
            self.settings[key] = tensor.shape[-2]

    def name_splitting(self, name: str) -> None:
        """Ollama knows few pre-tokenizers by name, and runs the one that the architecture has."""
        if _is_one_of(self.tokenizer.get("pre", "default"), "default"):
            self.tokenizer["pre"] = name


def in_usual_dialect(metadata: Metadata, tensors: Tensors) -> tuple[Metadata, Tensors]:
    name = metadata.get("general.architecture")
    own, tokenizer = _under(f"{name}.", metadata), _under(_TOKENIZER, metadata)
    if not (_is_one_of(name, *_RULES) and "block_count" in own):  # An adapter has no such count.
        return metadata, tensors
    settings = {
        _RENAMED_SETTINGS.get(key, key): value
        for key, value in own.items()
        if not (key.startswith(_OTHER_SETTINGS) or key in _SECTIONS)
        and not _is_one_of(value, *_UNSET.get(key, ()))
    }
    text = {key: each for key, each in tensors.items() if not key.startswith(_OTHER_TENSORS)}
    header = _Header(str(name), settings, tokenizer, text, own.keys())
    _RULES[header.architecture](header)
    _translate_vocabulary(header)
    others = {x: y for x, y in metadata.items() if not x.startswith((f"{name}.", _TOKENIZER))}
    return others | {
        "general.architecture": header.architecture,
        **{f"{header.architecture}.{key}": value for key, value in header.settings.items()},
        **{_TOKENIZER + key: value for key, value in header.tokenizer.items()},
    }, header.tensors


def _under(prefix: str, metadata: Metadata) -> Metadata:
    return {key.removeprefix(prefix): x for key, x in metadata.items() if key.startswith(prefix)}


def _is_one_of(value: Any, *choices: Any) -> bool:
    """Compares a value that, in a damaged file, may be of any type."""
    return not isinstance(value, np.ndarray) and value in choices


def _translate_vocabulary(header: _Header) -> None:
    tokenizer = header.tokenizer
    if isinstance(ends := tokenizer.get("eos_token_ids"), np.ndarray):
        others = (x for x in ends.tolist() if not _is_one_of(tokenizer.get("eos_token_id"), x))
        for key, index in zip(("eot_token_id", "eom_token_id"), others, strict=False):
            tokenizer.setdefault(key, index)
    tokens, table = tokenizer.get("tokens"), header.tensors.get("token_embd.weight")
    types, scores = (tokenizer.get(key) for key in ("token_type", "scores"))
    if not (isinstance(types, np.ndarray) and isinstance(scores, np.ndarray)):
        return
    if table and isinstance(tokens, Strings) and tokens.count == len(types) == len(scores):
        # Gemma3's last token stands for an image, and has no row. Ollama's padding has this score.
        count, is_padding = table.shape[0], (types == TokenType.USER_DEFINED) & (scores == -1)
        tokenizer["token_type"] = np.where(is_padding, TokenType.UNUSED.value, types)[:count]
        tokenizer["tokens"] = replace(tokens, count=min(count, tokens.count))


def _llama(header: _Header) -> None:
    if "attention.head_dim" in header.settings:
        header.settings["rope.dimension_count"] = header.settings.pop("attention.head_dim")
    tokens = header.tokenizer.get("tokens")
    if isinstance(tokens, Strings) and tokens.count == _LLAMA3_TOKENS:
        header.name_splitting("llama-bpe")


def _gemma(header: _Header) -> None:
    header.tokenizer.setdefault("add_space_prefix", False)


def _gemma3(header: _Header) -> None:
    _gemma(header)
    settings = header.settings
    if {"rope.local.freq_base", "vision.block_count"} & set(header.stored_keys):
        settings.setdefault("attention.layer_norm_rms_epsilon", 1e-6)
        settings.setdefault("rope.freq_base", 1e6)
        # Ollama itself makes these two corrections, to models that have windows.
        has_windows = not _is_one_of(settings.get("rope.scaling.type"), "yarn")
        if has_windows and _is_one_of(settings["block_count"], _GEMMA3_1B_LAYERS):
            settings.pop("final_logit_softcapping", None)
        if has_windows and _is_one_of(settings["block_count"], *_LARGER_GEMMA3_LAYERS):
            settings |= {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
    if "dense.0.weight" in header.tensors:
        header.architecture = "gemma-embedding"
        settings.pop("attention.causal", None)
        header.rename_tensors(r"^dense\.0", "dense_2")
        header.rename_tensors(r"^dense\.1", "dense_3")
        header.rename_tensors(r"^norm\.", "output_norm.")


def _gemma4(header: _Header) -> None:
    if _is_one_of(header.tokenizer.get("pre"), "gemma4"):
        header.tokenizer["model"] = "gemma4"
    header.rename_tensors(r"ffn_gate_inp\.per_expert_scale", "ffn_down_exps.scale")


def _gpt_oss(header: _Header) -> None:
    header.architecture = "gpt-oss"
    header.name_splitting("gpt-4o")
    header.settings.setdefault("rope.scaling.type", "yarn")
    header.take_rows("expert_feed_forward_length", "ffn_gate_exps")
    header.rename_tensors(r"\.attn_out\.", ".attn_output.")
    header.rename_tensors(r"\.attn_sinks$", ".attn_sinks.weight")
    header.rename_tensors(r"\.ffn_norm\.", ".post_attention_norm.")


def _phi3(header: _Header) -> None:
    header.tensors = {name: each for name, each in header.tensors.items() if all(each.shape)}


def _olmo3(header: _Header) -> None:
    header.architecture = "olmo2"
    header.tokenizer["pre"] = "dbrx"  # Ollama takes it for Llama 3's, which has the same pattern.


def _lfm2(header: _Header) -> None:
    if "output_norm.weight" in header.tensors:
        header.rename_tensors("^output_norm", "token_embd_norm")
        header.take_rows("feed_forward_length", "ffn_gate")
        header.name_splitting("lfm2")


def _glm4_moe_lite(header: _Header) -> None:
    header.architecture = "deepseek2"
    for key in "attention.key_length_mla", "attention.value_length_mla":
        header.settings.pop(key, None)  # Here they describe the cache, and the others the heads.


def _qwen(text_architecture: str, header: _Header) -> None:
    """Reads a Qwen whose layers all have attention. With an encoder, it is read as its text."""
    if "vision.block_count" in header.stored_keys:
        header.architecture = text_architecture
    header.name_splitting("qwen2")
    if "expert_feed_forward_length" not in header.settings:
        header.take_rows("expert_feed_forward_length", "ffn_gate_exps")


def _delta_net(header: _Header) -> None:
    if not any(name.endswith(".ssm_dt") for name in header.tensors):
        return
    header.rename_tensors(r"\.ssm_dt$", ".ssm_dt.bias")
    if isinstance(counts := header.settings.get(key := "attention.head_count_kv"), np.ndarray):
        header.settings[key] = counts.max(initial=0).item()
        header.settings["attention.recurrent_layers"] = counts == 0
    if any(".ssm_ba." in name for name in header.tensors):  # Ollama may call it a Qwen3.5.
        header.architecture, header.tokenizer["pre"] = "qwen3next", "qwen2"


def _bert(header: _Header) -> None:
    if "add_cls_token" in header.tokenizer and "cls_token_id" in header.tokenizer:
        header.tokenizer |= {
            "bos_token_id": header.tokenizer["cls_token_id"],
            "add_bos_token": True,
        }


_RULES: dict[str, Callable[[_Header], None]] = {
    "llama": _llama,
    "mistral3": lambda header: header.name_splitting("tekken"),
    "gemma2": _gemma,
    "gemma3": _gemma3,
    "gemma-embedding": _gemma,
    "gemma4": _gemma4,
    "gptoss": _gpt_oss,
    "phi3": _phi3,
    "olmo3": _olmo3,
    "deepseek2": lambda _: None,  # It needs only what all of them do.
    "lfm2": _lfm2,
    "glm4moelite": _glm4_moe_lite,
    **{name: partial(_qwen, "qwen2") for name in ("qwen2", "qwen25vl")},
    **{name: partial(_qwen, "qwen3") for name in ("qwen3", "qwen3vl")},
    **{name: partial(_qwen, "qwen3moe") for name in ("qwen3moe", "qwen3vlmoe")},
    **dict.fromkeys(["qwen3next", "qwen35", "qwen35moe"], _delta_net),
    **dict.fromkeys(["bert", "nomic-bert"], _bert),
}
