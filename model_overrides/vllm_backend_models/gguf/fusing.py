"""The projections that run as one linear, which a file may hold joined or apart."""

from collections.abc import Iterator
from dataclasses import replace

from vllm_backend_models.gguf.header import DamagedFileError, StoredTensor
from vllm_backend_models.gguf.parameters import Parameters
from vllm_backend_models.gguf.settings import KV_HEADS, ModelSettings
from vllm_backend_models.gguf.tensor_scales import apply_tensor_scales
from vllm_backend_models.projections import fused_with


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
    """Gives NVFP4 its scales, and puts floats that are fused with quantized weights in rows."""
    apply_tensor_scales(parameters)
    quantized = {name for name, each in parameters.items() if each.is_quantized}
    for name in parameters.matching(r"\.weight"):
        others = {f"{module}.weight" for module in fused_with(name.removesuffix(".weight"))}
        if others & quantized:
            parameters[name] = parameters[name].in_rows()
