"""Gives the `rope_parameters` that turn positions as a GGUF model's settings and tensors do."""

import math
from typing import Any

from vllm_backend_errors import RefusalError
from vllm_backend_plugin.quantization.gguf.model import GgufModel
from vllm_backend_plugin.quantization.gguf.parameters import read_rows
from vllm_backend_plugin.quantization.gguf.settings import ModelSettings

ROTARY_FACTORS = {f"rope_{kind}.weight" for kind in ("freqs", "factors_long", "factors_short")}

_YARN_OPTIONS = {"beta_fast": float, "beta_slow": float, "truncate": bool}


def rope_parameters(settings: ModelSettings, head_size: int) -> dict[str, Any]:
    context = settings.size("context_length")
    rotary: dict[str, Any] = {"rope_theta": settings.take("rope.freq_base", float, 10_000.0)}
    if (width := settings.size("rope.dimension_count", head_size)) != head_size:
        rotary["partial_rotary_factor"] = width / head_size
    trained = settings.size("rope.scaling.original_context_length", context)
    kind = settings.take("rope.scaling.type", str, "linear")
    factor = settings.take("rope.scaling.factor", float, 0.0)
    factor = factor or settings.take("rope.scale_linear", float, 0.0) or 1.0
    is_scaled = kind != "none" and factor != 1

    if ROTARY_FACTORS & settings.model.tensors.keys():
        if is_scaled:
            raise settings.refusal("rope.scaling.factor")
        return rotary | _by_frequency(settings, width // 2, trained, context)
    if kind not in ("none", "linear", "yarn"):
        raise settings.refusal("rope.scaling.type")
    if not is_scaled:
        return rotary | {"rope_type": "default"}
    rotary |= {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        rotary |= {"original_max_position_embeddings": trained}
        for option, option_type in _YARN_OPTIONS.items():
            if settings.has(key := f"rope.scaling.yarn_{option}"):
                rotary[option] = settings.take(key, option_type)
        # Checkpoints mean different things by a magnitude, so only YaRN's usual one is taken.
        usual = 1 + 0.1 * math.log(max(factor, 1))
        for key in "rope.scaling.attn_factor", "rope.scaling.yarn_attn_factor":
            if not math.isclose(settings.take(key, float, usual), usual, rel_tol=1e-6):
                raise settings.refusal(key)
    return rotary


def frequency_factors(model: GgufModel, name: str, count: int) -> list[float]:
    """Each divides one frequency. Factors for all lengths take the place of those in `name`."""
    tensor = model.tensors.get("rope_freqs.weight") or model.tensors.get(name)
    if not tensor or (tensor.type_name, tensor.shape) != ("F32", (count,)):
        raise RefusalError(
            f"{model.path} lacks the {count} factors of its rotary. Convert the model again with "
            "llama.cpp."
        )
    return read_rows(tensor, range(1))[0].tolist()


def _by_frequency(
    settings: ModelSettings, frequencies: int, trained: int, context: int
) -> dict[str, Any]:
    """LongRoPE divides each frequency by a factor, so it also expresses Llama 3's scaling."""
    # vLLM takes no other magnitude than the one that LongRoPE derives from the two contexts.
    magnitude = settings.take("rope.scaling.attn_factor", float, 1.0)
    derived = math.sqrt(math.log(context, trained)) if context > trained > 1 else 1
    if not math.isclose(magnitude, derived, rel_tol=1e-6):
        raise settings.refusal("rope.scaling.attn_factor")
    return {
        "rope_type": "longrope",
        "original_max_position_embeddings": trained,
        "factor": context / trained,
        **{
            f"{x}_factor": frequency_factors(
                settings.model, f"rope_factors_{x}.weight", frequencies
            )
            for x in ("short", "long")
        },
    }
