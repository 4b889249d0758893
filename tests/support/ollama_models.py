"""The tiny models that the blobs in fixtures/ollama were made from."""

from dataclasses import dataclass, replace

from support.gguf_models import FIXTURES, ORIGINALS, Original

BLOBS = FIXTURES.with_name("ollama")


@dataclass(frozen=True)
class Imported:
    original: Original
    """Its text model."""
    architecture: str | None = None
    """What its config claims, if that is not the text model's class."""
    prefix: str = "model."
    """How the names of its decoder's tensors begin."""
    encoder: str | None = None
    """The name of one tensor of its image encoder."""


def _like(name, tokenizer=None, **options):
    original = ORIGINALS[name]
    own = original.options | options
    return replace(original, tokenizer=tokenizer or original.tokenizer, options=own)


_PLAIN = {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
_INNER, _OUTER = "model.language_model.", "language_model.model."
_VISUAL, _TOWER = "model.visual.merger.norm.weight", "vision_tower.vision_model.norm.weight"
_QWEN3_VL, _GEMMA4 = "Qwen3VL{}ForConditionalGeneration", "Gemma4ForConditionalGeneration"
# Ollama's converter drops what these leave out, or takes it from the published models.
_GEMMA3_ROTARY = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "default", "rope_theta": 1e6},
}
_GEMMA3 = _like("gemma3", rope_parameters=_GEMMA3_ROTARY)
_ONE_GROUP = {"n_group": 1, "topk_group": 1}
_SHALLOW = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
_THIN = _SHALLOW | {"linear_value_head_dim": 16, "moe_intermediate_size": 32}

IMPORTED = {
    "llama": Imported(_like("llama", attention_bias=False, mlp_bias=False, **_PLAIN)),
    "ministral3": Imported(ORIGINALS["ministral3"]),
    "mistral-small": Imported(
        _like("mistral", "tekken", **_PLAIN),
        "Mistral3ForConditionalGeneration",
        _OUTER,
        _TOWER,
    ),
    "phi3": Imported(
        _like("phi3", **_PLAIN, hidden_size=32, original_max_position_embeddings=256),
    ),
    "gemma2": Imported(ORIGINALS["gemma2"]),
    "gemma3": Imported(_GEMMA3),
    "gemma3-images": Imported(_GEMMA3, "Gemma3ForConditionalGeneration", _OUTER, _TOWER),
    "gemma4-moe": Imported(ORIGINALS["gemma4-moe"], _GEMMA4, _INNER, "model.vision_tower.std_bias"),
    "gpt-oss": Imported(ORIGINALS["gpt-oss"]),
    "olmo3": Imported(ORIGINALS["olmo3"]),
    "lfm2": Imported(ORIGINALS["lfm2"]),
    "deepseek-v3": Imported(_like("deepseek-v3", **_ONE_GROUP)),
    "glm4-moe-lite": Imported(
        _like("deepseek-v3", "glm4", **_ONE_GROUP, **_PLAIN), "Glm4MoeLiteForCausalLM"
    ),
    "qwen2.5-vl": Imported(
        ORIGINALS["qwen2"],
        "Qwen2_5_VLForConditionalGeneration",
        encoder="visual.merger.ln_q.weight",
    ),
    "qwen3-vl": Imported(_like("qwen3", "qwen2", **_PLAIN), _QWEN3_VL.format(""), _INNER, _VISUAL),
    "qwen3-vl-moe": Imported(_like("qwen3-moe", "qwen2"), _QWEN3_VL.format("Moe"), _INNER, _VISUAL),
    "qwen3-next": Imported(_like("qwen3-next", **_THIN)),
    "qwen3.5": Imported(
        _like("qwen3.5", **_SHALLOW), "Qwen3_5ForConditionalGeneration", _INNER, _VISUAL
    ),
    "qwen3.5-moe": Imported(
        _like("qwen3.5-moe", **_THIN), "Qwen3_5MoeForConditionalGeneration", _INNER, _VISUAL
    ),
}
IN_FLOATS = "qwen3-next", "qwen3.5-moe"
EMBEDDERS = ["bert"]
"""Those in `ENCODERS` that Ollama's converter takes."""


def blob(name):
    return BLOBS / f"sha256-{name}"
