"""The models that the files in fixtures/gguf-heads were made from."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path

from support.gguf_models import ORIGINALS, Original, _values, with_rounded_inputs
from support.heads.mtp import mtp_head, mtp_logits, one_more_layer

GGUF_FIXTURES = Path(__file__).parents[2] / "fixtures" / "gguf-heads"


def _changed(original, options):
    return replace(original, options=original.options | options)


# llama.cpp runs these only with keys as wide as values, and rotary sections that fit in a head.
_SQUARE_STATE = {"linear_key_head_dim": 32}
_SECTIONS = {
    "rope_parameters": {"rope_type": "default", "rope_theta": 1000.0, "partial_rotary_factor": 0.5}
    | {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
}
GGUF_ORIGINALS = {
    "qwen3.5": _changed(ORIGINALS["qwen3.5"], _SQUARE_STATE | _SECTIONS),
    "qwen3.5-moe": _changed(ORIGINALS["qwen3.5-moe"], _SQUARE_STATE | _SECTIONS),
    "qwen3-next": _changed(ORIGINALS["qwen3-next"], _SQUARE_STATE),
    "glm4-moe": ORIGINALS["glm4-moe"],
    # The converter drops DeepSeek-V3's head, but keeps GLM-4.7-Flash's, which is of its kind.
    # Without `scoring_func`, llama.cpp knows the router only at the published depth and vocabulary.
    "deepseek2": Original(
        "glm4_moe_lite",
        "glm4",
        ORIGINALS["deepseek-v3"].options
        | {"rope_parameters": {"rope_type": "default", "rope_theta": 1000.0}}
        | {"scoring_func": "sigmoid"},
    ),
}


def gguf_fixture(name):
    return GGUF_FIXTURES / f"{name}-Q4_0.gguf"


def gguf_original(name):
    """Returns the model and its head. Their weights lie on Q4_0's grid, so a file is exact."""
    original = GGUF_ORIGINALS[name]
    model = original.model()
    head = mtp_head(model)
    for key, parameter in head.named_parameters():
        parameter.data = _values(key, parameter.shape, list(range(8)), 8)
    head.mtp_block = _changed(original, one_more_layer(model.config)).model().model.layers[-1]
    return model, head


def gguf_oracle(name, rounded=False):
    """Returns an oracle like `Drafting`'s, which also takes `as_llama_cpp`.

    With `rounded`, each quantized linear rounds its inputs as the kernels do.
    """
    model, head = gguf_original(name)
    if rounded:
        model, head = with_rounded_inputs(model), with_rounded_inputs(head)
        # Rounding llama.cpp's state of zeros divides zero by zero.
        head.eh_proj.register_forward_pre_hook(lambda _, inputs: inputs[0].nan_to_num())
    return partial(mtp_logits, model, head)


def llama_cpp_drafts(name, kind="Q4_0"):
    """Returns cases of what llama.cpp drafted, each with `tokens`, `drafts` and `probabilities`.

    A probability is the draft's share among the ten likeliest tokens, to three places. The kind
    F32 is the file before it was quantized: the same weights, with no rounding of their inputs.
    """
    return json.loads((GGUF_FIXTURES / "drafts.json").read_text())[f"{name}-{kind}"]
