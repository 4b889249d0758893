"""Works out from a checkpoint's headers how much memory its weights will take."""

import math
from collections.abc import Iterator

from vllm.config import ModelConfig

from vllm_backend_ops.formats import nvfp4
from vllm_backend_ops.formats.int4 import Int4Weight
from vllm_backend_ops.formats.int8 import Int8Weight
from vllm_backend_ops.formats.weight import Weight
from vllm_backend_plugin.weights.sources.files import Headers


def loaded_bytes(model: ModelConfig, headers: Headers, bits: int) -> int:
    """Returns the size of the weights when they are served as they are stored."""
    total = 0
    for name, dtype, count in _loaded_tensors(model, headers):
        if name.endswith(".weight_scale") and dtype == "F8_E4M3":  # NVFP4, less its codes
            inputs = (groups := headers[name]["shape"][-1]) * nvfp4.GROUP
            total += count // groups * (nvfp4.row_bytes(inputs) - inputs // 2)
        elif dtype.startswith(("F8", "BOOL")):
            total += count
        elif "F" in dtype:
            total += count * model.dtype.itemsize
        elif name.endswith("_blocks"):  # MXFP4, whose scales each get a second byte
            total += count * 17 // 16
        elif name.endswith(".weight") and dtype == "I8":  # W4A8 stores a byte for each weight.
            total += count * bits // 8
        else:
            total += count * int(dtype[1:]) // 8
    return total


def converted_bytes(model: ModelConfig, headers: Headers, bits: int) -> int:
    """Returns the size of a float model's weights once they are quantized to `bits`."""
    floats, int8 = model.dtype.itemsize, _weight_size(Int8Weight)
    linear = _weight_size(Int4Weight) if bits == 4 else int8
    # A tied head is an int8 copy of the embedding, which in 4 bits takes its place.
    table = (int8 if bits == 4 else floats + int8) if _is_tied(model) else floats
    total = 0.0
    for name, _, count in _loaded_tensors(model, headers):
        weights = 2 * count if name.endswith("_blocks") else count  # MXFP4 has two in a byte.
        total += weights * (table if "embed" in name else int8 if "lm_head" in name else linear)
    return int(total)


def _loaded_tensors(model: ModelConfig, headers: Headers) -> Iterator[tuple[str, str, int]]:
    """Yields the name, dtype and number of elements of each tensor that vLLM does not skip."""
    for name, header in headers.items():
        if "rotary_emb." not in name and not (_is_tied(model) and name.endswith("lm_head.weight")):
            yield name, header["dtype"], math.prod(header["shape"])


def _weight_size(kind: type[Weight]) -> float:
    """Returns the bytes of one weight, as its format states them."""
    inputs, elements = (stored := kind.stored["qweight"]).block
    return stored.dtype.itemsize * elements / inputs


def _is_tied(model: ModelConfig) -> bool:
    return getattr(model.hf_text_config, "tie_word_embeddings", False)
