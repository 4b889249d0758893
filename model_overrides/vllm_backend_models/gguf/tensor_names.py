"""Maps from GGUF tensor names to Hugging Face module names, which most families share."""

from collections.abc import Mapping

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"
PROJECTIONS = "gate_proj", "up_proj", "down_proj"
_KINDS = "weight", "bias", "scale", "input_scale", "k_scale", "v_scale"


def original_name(name: str, known: Mapping[str, str]) -> str | None:
    module, _, kind = name.rpartition(".")
    if name not in known and module in known and kind in _KINDS:
        return f"{known[module]}.{kind}"
    return known.get(name)


def mlp_names(path: str, ending: str = "", parts: tuple[str, ...] = PROJECTIONS) -> dict[str, str]:
    stored = (f"ffn_{part}{ending}" for part in ("gate", "up", "down"))
    return {name: f"{path}.{part}" for name, part in zip(stored, parts, strict=True)}


TABLES = {"token_embd": EMBEDDING, "output": HEAD}
OUTER = TABLES | {"output_norm": "model.norm"}
ATTENTION = {f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"} | {
    "attn_output": "self_attn.o_proj"
}
HEAD_NORMS = {f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"}
NORMS = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
# Newer architectures have this name for the norm before the feed-forward.
NEWER_NORMS = {"attn_norm": "input_layernorm", "post_attention_norm": "post_attention_layernorm"}
MLP = mlp_names("mlp")
EXPERTS = mlp_names("mlp.experts", "_exps") | {
    "ffn_gate_up_exps": "mlp.experts.gate_up_proj",
    "ffn_gate_inp": "mlp.gate",
}
