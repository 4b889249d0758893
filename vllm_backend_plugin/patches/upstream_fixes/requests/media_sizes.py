"""Refuses images, videos and sounds that the model cannot take, before they are preprocessed."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from vllm.exceptions import VLLMValidationError

from vllm_backend_models.families import find_family
from vllm_backend_plugin.patching import Method, PatchSet

SIZE_PATCHES = PatchSet(
    "vLLM preprocesses all of a prompt's media before it checks their length, which can take "
    "gigabytes, and it drops the end of a long sound."
)


@SIZE_PATCHES.wraps("vllm.renderers.base.BaseRenderer._process_multimodal")
def _check_sizes_first(
    original: Method,
    self: Any,
    prompt: Any,
    mm_data: Any,
    mm_uuids: Any,
    mm_processor_kwargs: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    from vllm.multimodal.parse import ProcessorBatchItems

    processor = self.get_mm_processor()
    media = [
        (modality, item)
        for modality, items in processor.info.parse_mm_data(mm_data).items()
        if isinstance(items, ProcessorBatchItems)  # The others are embeddings already.
        for item in items.get_all()
        if item is not None  # It is in vLLM's cache.
    ]
    _check_durations(processor.info, [item for modality, item in media if modality == "audio"])
    if not self.model_config.is_encoder_decoder:  # whose media take none of the context
        _check_context(processor, media, mm_processor_kwargs or {})
    return original(self, prompt, mm_data, mm_uuids, mm_processor_kwargs, *args, **kwargs)


def _check_durations(info: Any, sounds: list[Any]) -> None:
    family = find_family(info.ctx.model_config.hf_config)
    if not (sounds and family and family.prompts.longest_sound):
        return
    processor = info.get_hf_processor()
    seconds = max(map(len, sounds)) / processor.feature_extractor.sampling_rate
    if seconds > (most := family.prompts.longest_sound(processor)):
        raise VLLMValidationError(
            f"A sound lasts {seconds:.2f} s, and the model hears only {most:g} s at a time. "
            "Cut it into shorter ones.",
            parameter="audio",
        )


def _check_context(
    processor: Any, media: list[tuple[str, Any]], options: Mapping[str, Any]
) -> None:
    """Refuses media that alone overflow the context. Text may be truncated, so is not counted."""
    context, tokens = processor.info.ctx.model_config.max_model_len, 0
    for count, (modality, item) in enumerate(media, 1):
        alone = processor.info.parse_mm_data({modality: [item]}, validate=False)
        own = _tokens_by_size(processor, alone, options)
        if own is None and len(media) > 1:
            own = _tokens_by_preprocessing(processor, alone, options)
        tokens += own or 0
        if tokens > context:
            raise VLLMValidationError(
                f"The first {count} of the prompt's {len(media)} images, videos or sounds take "
                f"{tokens} tokens, and the maximum model length is {context}. Send fewer or "
                "smaller ones, or raise --max-model-len.",
                parameter=modality,
            )


def _tokens_by_size(processor: Any, alone: Any, options: Mapping[str, Any]) -> int | None:
    """Counts an item's tokens from its size, or returns None if the model must preprocess it."""
    from vllm.multimodal.inputs import MultiModalKwargsItems

    with suppress(Exception):  # Each such model misses its preprocessed item in another way.
        updates = processor._get_mm_prompt_updates(alone, options, MultiModalKwargsItems({}))
        return _placeholder_length(updates)
    count = getattr(processor.info, "get_num_image_tokens", None)
    if "image" in alone and count and "image_processor" in inspect.signature(count).parameters:
        width, height = alone["image"].get_image_size(0)  # Qwen's models are asked like this.
        return count(
            image_width=width,
            image_height=height,
            image_processor=processor.info.get_image_processor(**options),
            mm_kwargs=options,
        )
    return None


def _tokens_by_preprocessing(processor: Any, alone: Any, options: Mapping[str, Any]) -> int:
    """Counts one item's tokens by preprocessing it alone, which takes little memory."""
    from vllm.multimodal.processing import ProcessorInputs, TimingContext

    inputs = ProcessorInputs([], alone, hf_processor_mm_kwargs=options)
    with suppress(Exception):  # vLLM meets the same fault with the whole prompt, and reports it.
        result = processor._apply_hf_processor(inputs, TimingContext(enabled=False))
        return _placeholder_length(result.prompt_updates)
    return 0


def _placeholder_length(updates: Mapping[str, Any]) -> int:
    """Returns the fewest tokens that any of one item's prompt updates would insert."""
    ((ways,),) = (each for each in updates.values() if each)
    return min(len(way.content.full) for way in ways)
