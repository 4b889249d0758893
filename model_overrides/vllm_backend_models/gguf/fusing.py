"""The projections that run as one linear, which a file may hold joined or apart."""

from collections.abc import Iterator
from dataclasses import replace

from vllm_backend_errors import RefusalError
from vllm_backend_models.gguf.header import DamagedFileError, StoredTensor
from vllm_backend_models.gguf.parameters import Parameters
from vllm_backend_models.gguf.settings import KV_HEADS, ModelSettings

_FUSED = [
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("q_lin", "k_lin", "v_lin"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("fc11", "fc12"),
]


def with_qkv_apart(tensor: StoredTensor, settings: ModelSettings) -> Iterator[StoredTensor]:
    """Undoes the converter's --fuse-qkv. A delta net's tensor has that name too, and stays."""
    layer, is_fused, kind = tensor.name.partition(".attn_qkv.")
    output = settings.model.tensors.get(f"{layer}.attn_output.weight")
    if not (is_fused and output):
        yield tensor
        return
    index = int(layer.removeprefix("blk."))
    heads = settings.by_layer("attention.head_count", index + 1)[index]
    kv_heads = settings.by_layer(KV_HEADS, index + 1)[index] if settings.has(KV_HEADS) else heads
    keys = kv_heads * output.shape[-1] // max(heads, 1)
    if (queries := tensor.shape[0] - 2 * keys) <= 0:  # They may have a gate beside them.
        raise DamagedFileError(tensor.path, f"{tensor.name} has too few rows")
    is_bias = len(tensor.shape) == 1
    each = tensor.row_bytes // tensor.shape[0] if is_bias else tensor.row_bytes
    for part, first, rows in ("q", 0, queries), ("k", queries, keys), ("v", queries + keys, keys):
        yield replace(
            tensor,
            name=f"{layer}.attn_{part}.{kind}",
            shape=(rows, *tensor.shape[1:]),
            offset=tensor.offset + first * each,
            row_bytes=rows * each if is_bias else each,
        )


def make_fusable(parameters: Parameters) -> None:
    """Refuses projections that run as one linear, if only some of them are quantized."""
    for parts in _FUSED:
        for name in parameters.matching(rf"\.{parts[0]}\.weight"):
            parent = name.removesuffix(f"{parts[0]}.weight")
            found = [*filter(None, (parameters.get(f"{parent}{part}.weight") for part in parts))]
            if len({each.is_quantized for each in found}) > 1:
                raise RefusalError(
                    f"{' and '.join(each.stored.name for each in found)} run as one linear, but "
                    "the GGUF file keeps only some of them in floats. Serve another of the model's "
                    "files, such as Q8_0."
                )
