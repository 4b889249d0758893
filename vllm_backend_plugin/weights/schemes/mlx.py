"""Refuses MLX's quantized checkpoints, whose settings would pass for vllm-mlu's."""

from collections.abc import Mapping
from typing import Any

from vllm_backend_errors import RefusalError

_REFUSAL = (
    "It is an MLX checkpoint, which vllm-backend-plugin does not read. Serve the model that it was "
    "made from, or a GGUF file of that."
)


def refuse_by_config(model: str, config: Any) -> None:
    settings = getattr(config, "quantization", None)
    if isinstance(settings, dict) and {"bits", "group_size"} <= settings.keys():
        raise RefusalError(f"{model}: {_REFUSAL}")


def refuse_by_tensors(headers: Mapping[str, Mapping[str, Any]]) -> None:
    for name in headers:
        weight = headers.get(f"{name.removesuffix('.scales')}.weight", {})
        if name.endswith(".scales") and weight.get("dtype") == "U32":
            raise RefusalError(_REFUSAL)
