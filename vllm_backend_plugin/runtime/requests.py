"""Checks a request's parameters, through the platform's hook."""

from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams

# Logits stay finite in float32 under factors and offsets up to this.
_LARGEST = 1e30
# The model's own stop tokens share the sampler's table with the request's.
_OWN_STOP_TOKENS = 16
# The engine reads these from extra_args, which may hold anything.
_TRANSFERS = "kv_transfer_params", "ec_transfer_params"


def check_parameters(inputs: Any, params: Any) -> None:
    """Rejects the sampling parameters that no model could be served with."""
    if not isinstance(params, SamplingParams):
        return
    from vllm.v1.worker.cpu import logits_processors as tables

    stops = params.stop_token_ids if params.min_tokens else ()
    for name, values, most in (
        ("allowed_token_ids", params.allowed_token_ids, tables.MAX_NUM_ALLOWED_TOKEN_IDS),
        ("logit_bias", params.logit_bias, tables.MAX_NUM_LOGIT_BIAS_TOKENS),
        ("stop_token_ids", stops, tables.MAX_NUM_STOP_TOKEN_IDS - _OWN_STOP_TOKENS),
    ):
        if len(values or ()) > most:
            raise VLLMValidationError(f"At most {most} tokens are supported.", parameter=name)
    biases, extra = (params.logit_bias or {}).values(), params.extra_args or {}
    for name, fits, limits in (
        (
            "repetition_penalty",
            1 / _LARGEST < params.repetition_penalty < _LARGEST,
            f"between {1 / _LARGEST:g} and {_LARGEST:g}",
        ),
        ("logit_bias", all(bias < _LARGEST for bias in biases), f"below {_LARGEST:g}"),
        ("seed", -(2**63) <= (params.seed or 0) < 2**63, "a signed 64-bit integer"),
        *((name, isinstance(extra.get(name), dict | None), "an object") for name in _TRANSFERS),
    ):
        if not fits:
            raise VLLMValidationError(f"It must be {limits}.", parameter=name)
    if params.prompt_logprobs is not None and count_images(inputs.get("decoder_prompt")):
        raise VLLMValidationError(
            "Its image token has no probability. Leave out echo and prompt_logprobs.",
            parameter="prompt_logprobs",
        )


def count_images(prompt: Any) -> int:
    return len((prompt or {}).get("mm_placeholders", {}).get("image", ()))
