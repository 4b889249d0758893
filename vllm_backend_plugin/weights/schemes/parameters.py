"""The parameters of a quantized linear. Each checks the stored tensors that it is given."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import (
    LinearBase,
    MergedColumnParallelLinear,
    QKVParallelLinear,
)
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.utils import set_weight_attrs

from vllm_backend_errors import RefusalError
from vllm_backend_ops.formats.weight import Stored, Weight
from vllm_backend_plugin.system.heap import note_freed

Loader = Callable[..., None]


@dataclass(frozen=True)
class Scheme:
    """Says how one linear is quantized, whichever kind of checkpoint it comes from."""

    format: type[Weight]
    tensors: frozenset[str] = frozenset()
    """Which of the format's optional tensors the layer has."""
    group_size: int | None = None
    """How many inputs share a scale; by default, all."""
    padding: int = 1
    """Stored sizes may be rounded up to a multiple of this."""


def add_parameters(
    layer: Any, scheme: Scheme, outputs: int, own: range, all_inputs: int, load_shard: Loader
) -> None:
    """Registers the scheme's tensors on the layer. `outputs` and `own` inputs are this rank's."""
    inputs = len(own)

    def by_output(*row: int, columns: Any = ...) -> Loader:
        def load(parameter: Tensor, stored: Tensor, *shard: Any) -> None:
            rows = _stored_outputs(layer, *shard)
            if not row:  # a scale or zero point, perhaps for all the outputs
                stored = stored.flatten() if stored.shape[1:] in ((), (1,)) else stored
                stored = stored.expand(rows) if stored.numel() == 1 else stored
            stored = _checked(stored, parameter, (rows, *row), scheme.padding)
            load_shard(parameter, stored[:, columns] if row else stored, *shard)

        return load

    def by_rows(cut: Callable[[Tensor, range, int], Tensor]) -> Loader:
        """Loads grouped rows. The parameter grows to the widest, as fused parts may differ."""

        def load(parameter: Tensor, stored: Tensor, *shard: Any) -> None:
            shape = _stored_outputs(layer, *shard), stored.shape[-1]
            rows = cut(_checked(stored, parameter, shape), own, all_inputs)
            width = max(rows.shape[1], parameter.shape[1])
            parameter.data = _widened(parameter.data, width)
            load_shard(parameter, _widened(rows, width), *shard)
            if isinstance(layer, VocabParallelEmbedding):  # Its padding must be rows too.
                parameter.data[layer.shard_indices.num_org_elements :] = rows[0]
            note_freed(stored.nbytes)  # Repacking has made and dropped about as much.

        return load

    def by_input(parameter: Tensor, stored: Tensor, *_: Any) -> None:
        load = load_shard if inputs < all_inputs else _load_copy
        load(parameter, _checked(stored, parameter, (all_inputs,)))

    def whole(parameter: Tensor, stored: Tensor, *_: Any) -> None:
        _load_copy(parameter, _checked(stored.flatten(), parameter, parameter.shape))

    size = scheme.group_size
    # Only a format that is told the groups' size can begin or end inside one.
    if size and inputs % size and "group_size" not in scheme.tensors:
        raise RefusalError(
            f"{layer.prefix} has {inputs} inputs on this rank, which its groups of {size} do not "
            "divide. Use a smaller --tensor-parallel-size."
        )

    def layout(stored: Stored) -> tuple[tuple[int, ...], Loader, dict[str, int]]:
        """Returns this rank's shape, the loader, and the dimensions to shard."""
        if stored.shard:
            return (outputs, 0), by_rows(stored.shard), {"output_dim": 0}
        each, elements = (size, 1) if "groups" in stored.dims else stored.block
        if len(stored.dims) == 2 and each:
            # A block that straddles two ranks goes to both.
            first, end = own.start // each * elements, -(-own.stop // each) * elements
            load = by_output(-(-all_inputs // each) * elements, columns=slice(first, end))
            return (outputs, end - first), load, {"output_dim": 0}
        if stored.dims == ("inputs",):
            return (inputs,), by_input, {"input_dim": 0}
        if stored.dims:
            return (outputs,), by_output(), {"output_dim": 0}
        return (elements,), whole, {}

    for name, stored in scheme.format.stored.items():
        if not stored.optional or name in scheme.tensors:
            shape, load, dims = layout(stored)
            parameter = nn.Parameter(torch.empty(shape, dtype=stored.dtype), requires_grad=False)
            set_weight_attrs(parameter, {"weight_loader": load, **dims})
            layer.register_parameter(name, parameter)


def require_finite(stored: Tensor, what: str = "It") -> None:
    if stored.dtype == torch.float8_e4m3fn:  # It has no infinity, and torch cannot order it.
        stored = (stored.view(torch.uint8) & 0x7F).amax().view(stored.dtype).float()
    elif stored.is_floating_point() and stored.itemsize == 1:
        raise RefusalError(f"{what} is {stored.dtype}, and the only fp8 that we read is e4m3fn.")
    if stored.numel() and not torch.stack(stored.aminmax()).isfinite().all():
        raise RefusalError(f"{what} is not finite.")


def refuse_oversized_floats(layer: LinearBase) -> None:
    """Makes a float weight's loader refuse an oversized tensor, which vLLM would silently cut."""
    load = getattr(getattr(layer, "weight", None), "weight_loader", None)
    if load is None or getattr(load, "__self__", load) is not layer:  # The model has its own.
        return

    @functools.wraps(load)
    def checked(parameter: Tensor, stored: Tensor, *shard: Any, **options: Any) -> Any:
        part = next(iter((*shard, options.get("loaded_shard_id"))))
        if stored.ndim == 2:
            shape = [_stored_outputs(layer, part), layer.input_size]
            if any(size > wanted for size, wanted in zip(stored.shape, shape, strict=True)):
                raise RefusalError(
                    f"The weight of {layer.prefix} has the shape {list(stored.shape)}, and by "
                    f"config.json {shape}. Restore the model's own config."
                )
        return load(parameter, stored, *shard, **options)

    layer.weight.weight_loader = checked


def _stored_outputs(layer: Any, shard: Any = None) -> int:
    """Counts the outputs of the stored tensor for the layer, or its `shard`, on all ranks."""
    if isinstance(layer, VocabParallelEmbedding):
        return layer.org_vocab_size
    sizes: dict[Any, int]
    if isinstance(layer, QKVParallelLinear):
        heads, kv_heads, size = layer.total_num_heads, layer.total_num_kv_heads, layer.head_size
        sizes = {"q": heads * size, "k": kv_heads * size, "v": kv_heads * layer.v_head_size}
    elif isinstance(layer, MergedColumnParallelLinear):
        sizes = dict(enumerate(layer.output_sizes))
    else:
        return layer.output_size
    shards = sizes if shard is None else shard if isinstance(shard, tuple) else [shard]
    return sum(sizes[each] for each in shards)


def _checked(stored: Tensor, parameter: Tensor, shape: tuple[int, ...], padding: int = 1) -> Tensor:
    if stored.ndim != len(shape) or any(
        size not in (wanted, wanted + -wanted % padding)
        for size, wanted in zip(stored.shape, shape, strict=True)
    ):
        raise RefusalError(f"Its shape is {list(stored.shape)}, not {list(shape)}.")
    if not (stored.is_floating_point() and parameter.is_floating_point()):
        if stored.dtype != parameter.dtype:
            raise RefusalError(f"Its type is {stored.dtype}, not {parameter.dtype}.")
    else:
        require_finite(stored)
    return stored[tuple(map(slice, shape))]


def _widened(rows: Tensor, width: int) -> Tensor:
    return rows if rows.shape[1] == width else nn.functional.pad(rows, (0, width - rows.shape[1]))


def _load_copy(parameter: Tensor, stored: Tensor) -> None:
    """Loads a tensor of which each fused projection stores a copy. The copies must be equal."""
    stored = stored.to(parameter)
    if getattr(parameter, "has_copy", False) and not torch.equal(parameter, stored):
        raise RefusalError("It differs from that of another projection of the same input.")
    parameter.data.copy_(stored)
    parameter.has_copy = True  # type: ignore[attr-defined]
