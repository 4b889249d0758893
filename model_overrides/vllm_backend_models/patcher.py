"""Replaces the forward of a model that vLLM has built and loaded."""

from collections.abc import Callable
from typing import Any

from torch import nn
from vllm.config import ModelConfig
from vllm.logger import init_logger
from vllm.model_executor.models.transformers.base import Base as TransformersBacked

from vllm_backend_models import patches
from vllm_backend_models.binding import bind, child
from vllm_backend_models.definitions.base import DefinedModel
from vllm_backend_models.families import find_family
from vllm_backend_models.family import NotExpressibleError
from vllm_backend_models.fused import FusedDecoder
from vllm_backend_models.patches import Patch

logger = init_logger(f"vllm.{__name__}")

Forward = Callable[..., Any]


def patch_model(
    model: nn.Module,
    model_config: ModelConfig,
    mlp_chunk_tokens: int,
    wrap: Callable[[Forward], Forward],
) -> tuple[Patch, ...]:
    """Returns the patches, which hold on to the model until they are undone.

    The model gets what `wrap` makes of the fused forward.
    """
    name = model_config.hf_config.architectures[0]
    try:
        decoder, fused = _fuse(model, model_config, mlp_chunk_tokens)
    except NotExpressibleError as cause:
        if isinstance(model, DefinedModel):
            raise ValueError(
                f"{name} runs only on the fused decoder, which cannot serve this checkpoint, "
                f"because {cause}. Serve one that keeps to its family's usual config."
            ) from None
        logger.info("%s keeps vLLM's forward, on the plugin's ops, because %s.", name, cause)
        return ()

    reason = "The shared decoder fuses norms, quantization and residuals."
    if isinstance(model, TransformersBacked):
        # Its inner model speaks transformers' language, so the seam is the outer one.
        forward = Patch(model, "forward", wrap(fused.forward), reason, ("args", "kwargs"))
    else:
        leading = "input_ids", "positions", "intermediate_tensors", "inputs_embeds"
        owner = model if isinstance(model, DefinedModel) else decoder
        forward = Patch(owner, "forward", wrap(fused.forward), reason, leading)
    applied = (
        forward,
        Patch(
            model,
            "make_empty_intermediate_tensors",
            fused.make_empty_intermediate_tensors,
            "The shared decoder sends float32 states, and no residual, between pipeline stages.",
        ),
    )
    for patch in applied:
        patches.apply(patch)
    logger.info("%s runs on the fused decoder.", name)
    return applied


def _fuse(
    model: nn.Module, model_config: ModelConfig, mlp_chunk_tokens: int
) -> tuple[nn.Module, FusedDecoder]:
    family = find_family(model_config.hf_config)
    if family is None:
        raise NotExpressibleError("no family describes it")
    decoder = child(model, "model" if isinstance(model, TransformersBacked) else family.decoder)
    if not type(decoder).__module__.startswith(("vllm.", "transformers.", "torch.")):
        raise NotExpressibleError(f"its code is {type(decoder).__module__}, which may differ")
    config = model_config.hf_text_config
    return decoder, bind(decoder, family, config, model_config.max_model_len, mlp_chunk_tokens)
