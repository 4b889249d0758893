"""Finds the tokens that a checkpoint says are never to be sampled."""

from vllm.config import ModelConfig

from vllm_backend_errors import RefusalError


def suppressed_tokens(model: ModelConfig) -> list[int]:
    """Reads `suppress_tokens`: Whisper's non-speech tokens, or Gemma4's media placeholders."""
    if model.runner_type == "pooling":
        return []
    generation = model.try_get_generation_config() | model.override_generation_config
    tokens = generation.get("suppress_tokens") or []
    if not isinstance(tokens, list) or any(type(each) is not int for each in tokens):
        raise RefusalError(
            f"The suppress_tokens of {model.model} are no list of token ids. Correct them in its "
            "generation_config.json, or with --override-generation-config."
        )
    known = range(model.get_vocab_size())
    return [each for each in tokens if each in known]
