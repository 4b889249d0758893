"""What users are told about a conversion's accuracy."""

MEASURED = "measured_mean_kl"
"""Its key in the checkpoint's `quantization_config`."""

_MOST_HARMLESS_KL = 0.01


def warning_for(model: str, mean_kl: float) -> str | None:
    if mean_kl <= _MOST_HARMLESS_KL:
        return None
    return (
        f"{model} is hard to quantize in this way: its mean KL from the float model is "
        f"{mean_kl:.4f}, and above {_MOST_HARMLESS_KL} answers may suffer. Serve it in float, or "
        "try `vllm-backend quantize` with --alpha search, --keep-float or your own --calibration."
    )
