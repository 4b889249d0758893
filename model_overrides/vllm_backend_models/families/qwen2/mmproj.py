"""The projectors of Qwen2-VL and Qwen2.5-VL, and what Qwen3-VL's shares with them."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch

from vllm_backend_models.gguf.parameters import Parameter, Parameters, misfit
from vllm_backend_models.gguf.projector import (
    HEADS,
    LAYERS,
    PATCH,
    WIDTH,
    ImageModelClass,
    Projector,
    mlp_width,
    pixel_statistics,
)
from vllm_backend_models.gguf.settings import Config, ModelSettings
from vllm_backend_models.gguf.tensor_names import mlp_names

_KERNEL, _SECOND_FRAME = "visual.patch_embed.proj.weight", "visual.patch_embed.second_frame"
_MERGE, _WINDOW = "vision.spatial_merge_size", "vision.window_size"
BLOCK = {"ln1": "norm1", "ln2": "norm2", "attn_qkv": "attn.qkv", "attn_out": "attn.proj"}
BLOCK |= {f"attn_{x}": f"attn.{x}" for x in "qkv"}
STEM = {"v.patch_embd": "visual.patch_embed.proj", "v.patch_embd.weight.1": _SECOND_FRAME}
TOKENS = {
    "image": ("<|image_pad|>",),
    "video": ("<|video_pad|>",),
    "vision_start": ("<|vision_start|>",),
    "vision_end": ("<|vision_end|>",),
}


def qwen_config(settings: ModelSettings, ids: Mapping[str, int], **own: object) -> Config:
    vision = {
        "depth": settings.size(LAYERS),
        "num_heads": settings.size(HEADS),
        "patch_size": settings.size(PATCH),
        "spatial_merge_size": settings.size(_MERGE, 2),
    }
    return {"vision_config": vision | own, **{f"{x}_token_id": each for x, each in ids.items()}}


def widths(settings: ModelSettings) -> Config:
    return {
        "hidden_size": settings.size(WIDTH),
        "intermediate_size": mlp_width(settings),
        "out_hidden_size": settings.size("vision.projection_dim"),
    }


def with_sections(text: Config, settings: ModelSettings, **options: bool) -> Config:
    """Shares the rotary's pairs among time, height and width."""
    rotary, key = text["rope_parameters"], "rope.dimension_sections"
    sections = settings.model.integers(f"{settings.model.architecture}.{key}", [])
    size = text.get("head_dim") or text["hidden_size"] // text["num_attention_heads"]
    pairs = round(size * rotary.get("partial_rotary_factor", 1)) // 2
    if len(sections) < 3 or min(sections) < 0 or not sum(sections) == sum(sections[:3]) == pairs:
        raise settings.invalid(key, f"three counts that add up to {pairs}")
    return {"rope_parameters": rotary | {"mrope_section": sections[:3], **options}}


def qwen_processor(
    settings: ModelSettings, name: str, videos: Config, fewest: int, most: int
) -> Config:
    """`fewest` and `most` are the published model's bounds on an image's pixels."""
    if not settings.has(key := "vision.image_max_pixels"):
        settings.assume(f"an image is scaled to between {fewest:,} and {most:,} pixels")
    fewest = settings.size("vision.image_min_pixels", fewest)
    shared = pixel_statistics(settings) | {
        "size": {"shortest_edge": fewest, "longest_edge": settings.size(key, most)},
        "patch_size": settings.size(PATCH),
        "merge_size": settings.size(_MERGE, 2),
    }
    return {
        "processor_class": name,
        "image_processor": shared | {"image_processor_type": "Qwen2VLImageProcessor"},
        "video_processor": shared | videos,
    }


def _joined(*parts: Parameter, stacked: bool = False) -> Parameter:
    """Concatenates floats of one shape, or stacks two frames' kernels."""
    first, count = parts[0], len(parts)
    if other := next((each for each in parts if each.shape != first.shape), None):
        raise misfit(first, other)
    shape = (count * first.shape[0], *first.shape[1:])
    shape = (*first.shape[:2], count, *first.shape[2:]) if stacked else shape
    join = partial(torch.stack, dim=2) if stacked else torch.cat
    return replace(first, shape=shape, read=lambda _: join([each.read(None) for each in parts]))


def restore(parameters: Parameters, _: ModelSettings) -> None:
    if _KERNEL in parameters and (second := parameters.pop(_SECOND_FRAME, None)):
        parameters[_KERNEL] = _joined(parameters[_KERNEL], second, stacked=True)
    parameters.join("q", "k", "qk")
    parameters.join("qk", "v", "qkv")
    for name in parameters.matching(r"\.attn\.q\.bias"):
        *names, whole = (name.replace(".q.", f".{x}.") for x in ("q", "k", "v", "qkv"))
        if all(each in parameters for each in names):
            parameters[whole] = _joined(*map(parameters.pop, names))


def _qwen2_config(settings: ModelSettings, ids: Mapping[str, int]) -> Config:
    width, inner, outputs = widths(settings).values()
    return qwen_config(
        settings, ids, embed_dim=width, mlp_ratio=inner // width, hidden_size=outputs
    )


def _qwen2_5_config(settings: ModelSettings, ids: Mapping[str, int]) -> Config:
    period = settings.size("vision.n_wa_pattern")
    if not settings.has(_WINDOW):
        settings.assume("the encoder's windows are 112 pixels wide")
    own = {
        "fullatt_block_indexes": list(range(period - 1, settings.size(LAYERS), period)),
        "window_size": settings.size(_WINDOW, 112),
        "tokens_per_second": 2,
    }
    return qwen_config(settings, ids, **widths(settings), **own)


_processor = partial(
    qwen_processor,
    videos={"video_processor_type": "Qwen2VLVideoProcessor"},
    fewest=3136,
    most=12_845_056,
)
_QWEN2 = Projector(
    {"qwen2vl": ImageModelClass("qwen2_vl", "Qwen2VLForConditionalGeneration", "qwen2_vl_text")},
    "visual.blocks",
    BLOCK | {"ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"},
    STEM
    | {"v.post_ln": "visual.merger.ln_q"}
    | {f"mm.{x}": f"visual.merger.mlp.{x}" for x in "02"},
    TOKENS,
    _qwen2_config,
    partial(_processor, name="Qwen2VLProcessor"),
    with_sections,
    restore,
    unused=("v.position_embd.",),  # Early files have a table of zeros there.
)
_QWEN2_5 = ImageModelClass("qwen2_5_vl", "Qwen2_5_VLForConditionalGeneration", "qwen2_5_vl_text")

PROJECTORS = {
    "qwen2vl_merger": _QWEN2,
    "qwen2.5vl_merger": replace(
        _QWEN2,
        classes={"qwen2vl": _QWEN2_5},
        names=BLOCK | mlp_names("mlp"),
        config=_qwen2_5_config,
        processor=partial(_processor, name="Qwen2_5_VLProcessor"),
    ),
}
