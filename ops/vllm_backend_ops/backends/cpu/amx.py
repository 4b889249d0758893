"""A start-up check of the AMX kernel, which has been tested only on a software model of AMX."""

import functools
import warnings

import torch
from torch import Tensor

from vllm_backend_ops import _native
from vllm_backend_ops.backends.cpu.kernels import kernels, pack_int8_weight

AMX, _VNNI = "amx", "avx512-vnni"


@functools.cache
def checked_amx() -> str:
    """Returns AMX if its test product is bit-identical to VNNI's. Else warns, and returns VNNI."""
    if torch.equal(_test_product(_VNNI), _test_product(AMX)):
        return AMX
    warnings.warn(
        f"AMX is turned off, because its product differs from that of {_VNNI}, which serves in "
        "its place. Please report this, with the output of lscpu.",
        stacklevel=1,
    )
    return _VNNI


def _test_product(isa: str) -> Tensor:
    """Runs a fixed int8 linear that has both whole and partial tiles in each dimension."""
    _native.use_isa(isa)
    values = torch.Generator().manual_seed(0)
    # With this many outputs, each thread's largest task has several panels.
    sizes = [41, 128 * torch.get_num_threads() + 9]
    drawn = torch.randint(-128, 128, (sum(sizes), 200), generator=values, dtype=torch.int8)
    x, weight = drawn.split(sizes)
    x_scales, scales = torch.ones(sum(sizes), dtype=torch.float32).split(sizes)
    return kernels()["int8_linear"](x, x_scales, pack_int8_weight(weight), scales)
