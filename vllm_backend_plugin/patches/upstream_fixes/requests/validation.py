"""Rejects, with a 400, the requests that vLLM would let through to crash or stall the engine."""

from functools import cache
from typing import Any

import msgspec
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

from vllm_backend_models.families import find_family
from vllm_backend_plugin.patching import Method, PatchSet
from vllm_backend_plugin.runtime.requests import count_images

VALIDATION_PATCHES = PatchSet(
    "vLLM's hook for checking a request is told neither the model nor what the engine will get."
)
SEED_PATCHES = PatchSet("vLLM adds each choice's index to the seed, which can overflow.")

_PROCESSOR = "vllm.v1.engine.input_processor.InputProcessor"


@VALIDATION_PATCHES.wraps(f"{_PROCESSOR}._validate_model_inputs")
def _check_prompt(original: Method, self: Any, encoder_input: Any, decoder_input: Any) -> None:
    original(self, encoder_input, decoder_input)
    config, tokens = self.model_config.hf_config, decoder_input.get("prompt_token_ids") or []
    vocabulary = self.model_config.get_vocab_size()
    try:
        # A tokenizer may know more tokens than the model has rows for.
        for token in set(tokens) - {getattr(config, "image_token_index", None)}:
            if token >= vocabulary:
                raise ValueError(f"Token {token} is beyond the model's vocabulary of {vocabulary}.")
        if family := find_family(config):
            family.prompts.check(config, tokens, count_images(decoder_input))
    except ValueError as error:
        raise VLLMValidationError(str(error), parameter="prompt") from None


@VALIDATION_PATCHES.wraps(f"{_PROCESSOR}._validate_params")
def _check_params(original: Method, self: Any, params: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(params, msgspec.Struct):  # vLLM refuses anything else.
        _check_encodable(msgspec.structs.asdict(params))
    return original(self, params, *args, **kwargs)


@VALIDATION_PATCHES.wraps(f"{_PROCESSOR}.process_inputs")
def _check_processed_request(original: Method, self: Any, *args: Any, **kwargs: Any) -> Any:
    request = original(self, *args, **kwargs)
    if request.sampling_params is not None:
        _check_against_model(request, self.model_config)
    labels = "request_id", "cache_salt", "session_id", "priority"
    _check_encodable({name: getattr(request, name) for name in labels})
    _check_decodable(request.params)
    return request


@VALIDATION_PATCHES.wraps("vllm.v1.engine.async_llm.AsyncLLM.add_request")
async def _raise_as_validation_error(original: Method, self: Any, *args: Any, **kwargs: Any) -> Any:
    """Turns the built-in errors of vLLM's checks into a 400, in place of a 500 with no message."""
    try:
        return await original(self, *args, **kwargs)
    except (OverflowError, TypeError, ValueError) as error:
        raise VLLMValidationError(str(error)) from error


def _check_against_model(request: Any, model: Any) -> None:
    params, vocabulary = request.sampling_params, model.get_vocab_size()
    for name in ("logprobs", "prompt_logprobs"):
        if (getattr(params, name) or 0) > vocabulary:
            raise VLLMValidationError(
                f"The model has only {vocabulary} tokens. Ask for at most that many.",
                parameter=name,
            )
    if any(max(word) >= vocabulary for word in params.bad_words_token_ids or ()):
        raise VLLMValidationError("The model cannot generate one of them.", parameter="bad_words")
    room = model.max_model_len - len(request.prompt_token_ids or ())
    if params.min_tokens > room:
        raise VLLMValidationError(
            f"The context has room for only {room} tokens after this prompt.",
            parameter="min_tokens",
        )
    # The context ends the request there anyway, and the runner keeps this in 32 bits.
    params.max_tokens = min(params.max_tokens, model.max_model_len)


def _check_encodable(fields: dict[str, Any]) -> None:
    """Refuses values that JSON can hold, but not the MessagePack that takes them to the engine."""
    encoder = MsgpackEncoder()
    for name, value in fields.items():
        try:
            encoder.encode(value)
        except (OverflowError, TypeError, UnicodeError) as error:
            raise VLLMValidationError(
                f"It must consist of 64-bit numbers and valid Unicode: {error}.", parameter=name
            ) from None


def _check_decodable(params: Any) -> None:
    """Refuses parameters that the engine cannot decode, since it would then stop reading."""
    try:
        _decoder(params.__class__).decode(MsgpackEncoder().encode(params))
    except msgspec.ValidationError as error:
        raise VLLMValidationError(f"A parameter has the wrong type: {error}.") from None


_decoder = cache(MsgpackDecoder)


@SEED_PATCHES.wraps("vllm.v1.engine.parallel_sampling.ParentRequest._get_child_sampling_params")
def _wrap_seed_around(original: Method, self: Any, index: int) -> SamplingParams:
    params = original(self, index)
    if params.seed is not None:
        # vLLM takes -1 for no seed, so the choices step over it.
        seed = params.seed + (self.sampling_params.seed < -1 <= params.seed)
        params.seed = (seed + 2**63) % 2**64 - 2**63
    return params
