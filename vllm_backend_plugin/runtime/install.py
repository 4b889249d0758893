"""Puts a model that vLLM has loaded on the fused decoder, for our runner or another platform's."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.logger import init_logger
from vllm.model_executor.models.transformers.base import Base as TransformersBacked
from vllm.sequence import IntermediateTensors

from vllm_backend_errors import RefusalError
from vllm_backend_models.batch import Batch
from vllm_backend_models.bind import bind, find_decoder
from vllm_backend_models.building.spec_model import SpecModel
from vllm_backend_models.fused import FusedDecoder
from vllm_backend_models.roles import Binder, NotExpressibleError
from vllm_backend_plugin import patching
from vllm_backend_plugin.patching import Patch
from vllm_backend_plugin.runtime.attention_checks import check_attention

logger = init_logger(f"vllm.{__name__}")

RunStep = Callable[[FusedDecoder, Batch], Any]


def install(
    model: nn.Module, config: VllmConfig, mlp_chunk_tokens: int, run: RunStep
) -> tuple[Patch, ...]:
    """Replaces the model's forward with one that gives each step to `run`.

    Returns the patches, which hold the model until they are undone; or none, if it does not fit.
    """
    model_config = config.model_config
    check_attention(model, model_config)
    name, text_config = model_config.hf_config.architectures[0], model_config.hf_text_config
    limits = model_config.max_model_len, config.scheduler_config.max_num_batched_tokens
    try:
        family, decoder = find_decoder(model, model_config)
        fused = with_lora = bind(Binder(decoder, *limits, mlp_chunk_tokens), family, text_config)
        if config.lora_config:  # It knows tokens by their places in the step, so takes no chunks.
            with_lora = bind(Binder(decoder, *limits, limits[1], True), family, text_config)
    except NotExpressibleError as cause:
        if isinstance(model, SpecModel) or model_config.is_encoder_decoder:
            raise RefusalError(
                f"{name} runs only on the fused decoder, which cannot serve this checkpoint, "
                f"because {cause}. Serve one that keeps to its family's usual config."
            ) from None
        logger.info("%s keeps vLLM's forward, on the plugin's ops, because %s.", name, cause)
        return ()

    def forward(
        input_ids: Tensor | None,
        positions: Tensor,
        intermediate_tensors: IntermediateTensors | None = None,
        inputs_embeds: Tensor | None = None,
        encoder_outputs: Sequence[Tensor] = (),
        **others: Any,
    ) -> Tensor | IntermediateTensors:
        context = get_forward_context()
        inputs = input_ids, positions, intermediate_tensors, inputs_embeds
        plain = with_lora is fused or not context.batch_descriptor.num_active_loras
        layer_inputs = _tensors(others.get(family.layer_inputs_argument))
        batch = Batch(
            *inputs,
            context.attn_metadata,
            encoder_outputs,
            layer_inputs,
            replayable=plain and not encoder_outputs,
        )
        return run(fused if plain else with_lora, batch)

    reason = "The shared decoder fuses norms, quantization and residuals."
    if isinstance(model, TransformersBacked):
        # Its inner model speaks transformers' language, so the seam is the outer one.
        seam = Patch(model, "forward", forward, reason, ("args", "kwargs"))
    elif model_config.is_encoder_decoder:
        seam = Patch(model, "forward", forward, reason, ("input_ids", "positions"))
    else:
        leading = "input_ids", "positions", "intermediate_tensors", "inputs_embeds"
        owner = model if isinstance(model, SpecModel) else decoder
        seam = Patch(owner, "forward", forward, reason, leading)
    applied = [seam]
    if config.parallel_config.pipeline_parallel_size > 1:
        reason = "The shared decoder sends float32 states, and no residual, between stages."
        empty = fused.make_empty_intermediate_tensors
        applied.append(Patch(model, "make_empty_intermediate_tensors", empty, reason))
    for patch in applied:
        patching.apply(patch)
    return tuple(applied)


def _tensors(given: Tensor | IntermediateTensors | None) -> Sequence[Tensor]:
    if isinstance(given, IntermediateTensors):
        return list(given.tensors.values())
    return () if given is None else [given]
