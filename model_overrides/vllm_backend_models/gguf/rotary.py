"""Derives transformers' `rope_parameters` from a GGUF model's settings and tensors."""

import math

from vllm_backend_errors import RefusalError
from vllm_backend_models.gguf.header import DamagedFileError
from vllm_backend_models.gguf.model import GgufModel
from vllm_backend_models.gguf.parameters import read_rows
from vllm_backend_models.gguf.settings import Config, ModelSettings

ROTARY_FACTORS = {f"rope_{kind}.weight" for kind in ("freqs", "factors_long", "factors_short")}


def rotary_base(settings: ModelSettings, ending: str = "", default: float = 10_000.0) -> float:
    return settings.above(1, f"rope.freq_base{ending}", default)


def rope_parameters(settings: ModelSettings, head_size: int) -> Config:
    context = settings.size("context_length")
    rotary: Config = {"rope_theta": rotary_base(settings)}
    if (width := settings.at_most(head_size, "rope.dimension_count", head_size)) % 2:
        raise settings.invalid("rope.dimension_count", "even")
    if width != head_size:
        rotary["partial_rotary_factor"] = width / head_size
    trained = settings.size("rope.scaling.original_context_length", context)
    kind = settings.take("rope.scaling.type", str, "linear")
    factor = settings.scale("rope.scaling.factor", settings.scale("rope.scale_linear"))
    is_scaled = kind != "none" and factor != 1

    if ROTARY_FACTORS & settings.model.tensors.keys():
        if is_scaled:
            raise settings.refusal("rope.scaling.factor")
        return rotary | _as_longrope(settings, width // 2, trained, context)
    if kind not in ("none", "linear", "yarn"):
        raise settings.refusal("rope.scaling.type")
    if not is_scaled:
        return rotary | {"rope_type": "default"}
    if factor < 1:
        key = "rope.scaling.factor" if settings.has("rope.scaling.factor") else "rope.scale_linear"
        raise settings.invalid(key, "at least 1")
    rotary |= {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        rotary |= {"original_max_position_embeddings": trained}
        for option in "beta_fast", "beta_slow":
            if settings.has(key := f"rope.scaling.yarn_{option}"):
                rotary[option] = settings.above(0, key)
        if settings.has(key := "rope.scaling.yarn_truncate"):
            rotary["truncate"] = settings.take(key, bool)
        # Checkpoints mean different things by a magnitude, so only YaRN's usual one is taken.
        usual = 1 + 0.1 * math.log(factor)
        for key in "rope.scaling.attn_factor", "rope.scaling.yarn_attn_factor":
            if not math.isclose(settings.take(key, float, usual), usual, rel_tol=1e-6):
                raise settings.refusal(key)
    return rotary


def frequency_factors(model: GgufModel, name: str, count: int) -> list[float]:
    """Reads the divisor of each rotary frequency, from `rope_freqs` if present, or else `name`."""
    tensor = model.tensors.get("rope_freqs.weight") or model.tensors.get(name)
    if not tensor or (tensor.type_name, tensor.shape) != ("F32", (count,)):
        raise RefusalError(
            f"{model.path} lacks the {count} factors of its rotary. Convert the model again with "
            "llama.cpp."
        )
    if min(factors := read_rows(tensor, range(1))[0].tolist()) <= 0:
        raise DamagedFileError(tensor.path, f"the factors in {tensor.name} are not all above 0")
    return factors


def _as_longrope(settings: ModelSettings, frequencies: int, trained: int, context: int) -> Config:
    """Expresses per-frequency factors as LongRoPE, which also covers Llama 3's scaling."""
    # vLLM takes no other magnitude than the one that LongRoPE derives from the two contexts.
    magnitude = settings.take("rope.scaling.attn_factor", float, 1.0)
    derived = math.sqrt(math.log(context, trained)) if context > trained > 1 else 1
    if not math.isclose(magnitude, derived, rel_tol=1e-6):
        raise settings.refusal("rope.scaling.attn_factor")
    return {
        "rope_type": "longrope",
        "original_max_position_embeddings": trained,
        "factor": context / trained,
        "short_factor": frequency_factors(settings.model, "rope_factors_short.weight", frequencies),
        "long_factor": frequency_factors(settings.model, "rope_factors_long.weight", frequencies),
    }
