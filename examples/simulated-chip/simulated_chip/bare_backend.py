"""The least that a backend can be. It names its device, where every op's reference then runs."""

import os
from typing import Any

from simulated_chip import device
from vllm_backend_ops import Device, hookimpl


@hookimpl
def backend_unavailable_reason() -> str | None:
    # A real backend would look for its chip here.
    return None if os.environ.get("VBP_BACKEND") == "sim-bare" else "set VBP_BACKEND=sim-bare."


@hookimpl
def backend_device() -> Device:
    return Device("a simulated chip, with no kernels", type=device.register())


@hookimpl
def backend_ops() -> dict[str, Any]:
    return {}
