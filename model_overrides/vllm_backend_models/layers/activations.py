"""The activation between the two linears of vLLM's experts."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import functional

from vllm_backend_errors import RefusalError

_UNGATED: dict[str, Callable[[Tensor], Tensor]] = {
    "silu_no_mul": functional.silu,
    "gelu_no_mul": functional.gelu,
    "gelu_tanh_no_mul": partial(functional.gelu, approximate="tanh"),
    "relu2_no_mul": lambda x: x.relu().square(),
}


def expert_activation(moe: Any) -> str | Callable[[Tensor], Tensor]:
    """Returns its name in the experts op; or, if that lacks it, a function in torch."""
    name, limit = moe.activation.value, moe.swiglu_limit
    if name in ("silu", "gelu", "gelu_tanh") and limit is None:
        return name
    if name in _UNGATED:
        return _UNGATED[name]
    if name in ("silu", "swigluoai_uninterleave") and limit is not None:
        return partial(_clamped, limit, moe.swiglu_alpha or 1.0, moe.swiglu_beta or 0.0)
    if name == "swiglustep":
        return partial(_clamped_after, limit or 7.0)
    raise RefusalError(
        f"vllm-backend-plugin does not support experts with the activation {name}. "
        "Serve a model from docs/models.md."
    )


def _clamped(limit: float, sharpness: float, offset: float, x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=1)
    gate = gate.clamp(max=limit)
    return gate * (sharpness * gate).sigmoid() * (up.clamp(-limit, limit) + offset)


def _clamped_after(limit: float, x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=1)
    return functional.silu(gate).clamp(max=limit) * up.clamp(-limit, limit)
