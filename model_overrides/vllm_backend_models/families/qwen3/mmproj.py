"""The `qwen3vl_merger` projector, of Qwen3-VL and Qwen3.5."""

import re
from collections.abc import Mapping
from functools import partial

from vllm_backend_models.families.qwen2.mmproj import (
    BLOCK,
    STEM,
    TOKENS,
    qwen_config,
    qwen_processor,
    restore,
    widths,
    with_sections,
)
from vllm_backend_models.gguf.projector import ImageModelClass, Projector, shape_of
from vllm_backend_models.gguf.settings import Config, ModelSettings

_CLASSES = {
    "qwen3vl": ("qwen3_vl", "Qwen3VL"),
    "qwen3vlmoe": ("qwen3_vl_moe", "Qwen3VLMoe"),
    "qwen35": ("qwen3_5", "Qwen3_5"),
    "qwen35moe": ("qwen3_5_moe", "Qwen3_5Moe"),
}
_OUTER = STEM | {
    "v.position_embd": "visual.pos_embed",
    "v.post_ln": "visual.merger.norm",
    "mm.0": "visual.merger.linear_fc1",
    "mm.2": "visual.merger.linear_fc2",
}
_DEEPSTACK = {"norm": "norm", "fc1": "linear_fc1", "fc2": "linear_fc2"}
_VIDEOS = {
    "video_processor_type": "Qwen3VLVideoProcessor",
    "size": {"shortest_edge": 4096, "longest_edge": 25_165_824},
}


def _tapped_layers(settings: ModelSettings) -> list[int]:
    """Lists the layers whose outputs are added to those of the text's first layers."""
    found = (re.match(r"v\.deepstack\.(\d+)\.", name) for name in settings.model.tensors)
    return sorted({int(match[1]) for match in found if match})


def _deepstack_names(settings: ModelSettings) -> Mapping[str, str]:
    return {
        f"v.deepstack.{layer}.{stored}": f"visual.deepstack_merger_list.{index}.{name}"
        for index, layer in enumerate(_tapped_layers(settings))
        for stored, name in _DEEPSTACK.items()
    }


def _config(settings: ModelSettings, ids: Mapping[str, int]) -> Config:
    own = {
        "num_position_embeddings": shape_of(settings, "v.position_embd.weight")[0],
        "deepstack_visual_indexes": _tapped_layers(settings),
    }
    return qwen_config(settings, ids, **widths(settings), **own)


def _misfit(settings: ModelSettings, text: ModelSettings) -> str | None:
    ours, theirs = len(_tapped_layers(settings)), text.take("n_deepstack_layers", int, 0)
    return None if ours == theirs else f"it feeds {ours} of the text's layers, not {theirs}"


PROJECTORS = {
    "qwen3vl_merger": Projector(
        {
            architecture: ImageModelClass(kind, f"{name}ForConditionalGeneration", f"{kind}_text")
            for architecture, (kind, name) in _CLASSES.items()
        },
        "visual.blocks",
        BLOCK | {"ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"},
        _OUTER,
        TOKENS,
        _config,
        partial(
            qwen_processor, name="Qwen3VLProcessor", videos=_VIDEOS, fewest=65_536, most=16_777_216
        ),
        partial(with_sections, mrope_interleaved=True),
        restore,
        numbered_names=_deepstack_names,
        misfit=_misfit,
    )
}
