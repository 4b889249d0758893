"""Runs one op's cases on a backend and on the reference."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from vllm_backend_errors import RefusalError
from vllm_backend_ops import ops
from vllm_backend_ops.conformance import product_cases, row_cases, sequence_cases  # noqa: F401
from vllm_backend_ops.conformance.compare import difference
from vllm_backend_ops.conformance.draw import MAKERS, STEP_ROUNDINGS, Case, Draw, Unpacked
from vllm_backend_ops.hooks import Kernels
from vllm_backend_ops.op import OPS
from vllm_backend_ops.registry import Backend, load_backend

OP_NAMES = tuple(sorted(OPS))


@dataclass(frozen=True)
class Result:
    """The outcome of checking one op."""

    op: str
    status: Literal["pass", "fail", "falls back"]
    failure: str | None = None
    """The first case that failed, by its seed, and how."""
    seconds: float = 0.0
    reference_seconds: float = 0.0
    """Both times are totals over small cases, so they show overheads, not peak rates."""


def check(backend: str | Backend, op: str, cases: int = 30, timed: bool = False) -> Result:
    """Checks one op of a backend against its reference, on `cases` random calls.

    With `timed`, each case first runs once untimed, so that compilation is not counted.
    """
    if op not in OP_NAMES or cases < 1:
        raise RefusalError(
            f"Ask for at least one case, of one of these ops: {', '.join(OP_NAMES)}."
        )
    backend = load_backend(backend) if isinstance(backend, str) else backend
    if op not in backend.kernels:
        return Result(op, "falls back")
    # Only the linear that reads a packed weight can tell whether it is right.
    called = "int8_linear" if op == "pack_int8_weight" else op
    seconds = reference_seconds = 0.0
    for seed in range(cases):
        draw = Draw(seed)
        case = MAKERS[called](draw)
        for _ in range(1 + timed):
            expected, reference_time = _run({}, "cpu", called, case)
            try:
                actual, own_time = _run(backend.kernels, backend.device.type, called, case)
            except Exception as error:
                return Result(op, "fail", f"{_describe(seed, case)}: it raised {error!r}")
        seconds, reference_seconds = seconds + own_time, reference_seconds + reference_time
        if fault := next(_differences(called, actual, expected, case, draw.poisoned_row), None):
            return Result(op, "fail", f"{_describe(seed, case)}: {fault}")
    return Result(op, "pass", None, seconds, reference_seconds)


def _differences(
    op: str,
    actual: dict[str, Tensor],
    expected: dict[str, Tensor],
    case: Case,
    poisoned_row: int | None,
) -> Iterator[str]:
    if actual.keys() != expected.keys():
        yield "it returns another number of tensors"
        return
    for name, tensor in expected.items():
        is_output = name not in case.arguments
        # An argument is left alone, or holds what the op has computed into it.
        computed = is_output or (name in ("state", "kv_cache") and name in OPS[op].mutates)
        bounds = case if computed else Case({}, name == "residual")
        if name == "kv_cache" and (dequantize := case.dequantize_cache):
            actual[name], tensor = dequantize(actual[name]), dequantize(tensor)
            bounds = Case({}, STEP_ROUNDINGS, tensor.nan_to_num().abs().amax())
        scales = expected.get("output 1") if is_output and tensor.dtype == torch.int8 else None
        if fault := difference(
            actual[name], tensor, bounds, poisoned_row if is_output else None, scales
        ):
            yield f"{name} {fault}"


def _run(kernels: Kernels, device: str, op: str, case: Case) -> tuple[dict[str, Tensor], float]:
    """Runs a case on copies. Returns its outputs and tensor arguments by name, and the seconds."""
    with ExitStack() as stack:
        for name, declared in OPS.items():
            stack.enter_context(declared.replaced(kernels.get(name, declared.reference)))
        arguments = {name: _copy_to(value, device) for name, value in case.arguments.items()}
        start = time.perf_counter()
        returned = OPS[op](**arguments)
        outputs = (
            returned if isinstance(returned, tuple) else () if returned is None else (returned,)
        )
        tensors = {f"output {index}": each.cpu() for index, each in enumerate(outputs)}
        seconds = time.perf_counter() - start
    given = (name for name, value in case.arguments.items() if isinstance(value, Tensor))
    return tensors | {name: arguments[name].cpu() for name in given}, seconds


def _copy_to(value: Any, device: str) -> Any:
    """Copies an argument to the device, with its strides. An `Unpacked` weight is also packed."""
    if isinstance(value, Unpacked):
        weight, pack = value.weight.to(device), ops.pack_int8_weight
        return pack(weight) if weight.ndim == 2 else torch.stack([pack(each) for each in weight])
    if isinstance(value, list):
        return [_copy_to(each, device) for each in value]
    if not isinstance(value, Tensor):
        return value
    memory = value.new_empty(0).set_(value.untyped_storage()).to(device, copy=True)
    return memory.as_strided(value.shape, value.stride(), value.storage_offset())


def _describe(seed: int, case: Case) -> str:
    def short(value: Any) -> str:
        if isinstance(value, list):
            return f"[{', '.join(map(short, value))}]"
        value = value.weight if isinstance(value, Unpacked) else value
        shown = f"{value.dtype}{list(value.shape)}" if isinstance(value, Tensor) else repr(value)
        return shown.removeprefix("torch.")

    given = (
        f"{name}={short(value)}" for name, value in case.arguments.items() if value is not None
    )
    return f"case {seed} ({', '.join(given)})"
