"""Refuses at start-up, by name, what would otherwise fail at the first request or be ignored."""

from collections.abc import Iterator

from vllm.config import CompilationMode, ModelConfig, VllmConfig

from vllm_backend_errors import RefusalError
from vllm_backend_models.families import find_family, transcribes, why_unfused
from vllm_backend_models.sharing_groups import share_factor, stage_layers
from vllm_backend_models.spec import Family
from vllm_backend_plugin.runtime.attention import BLOCK_SIZE_STEP, PagedAttentionBackend
from vllm_backend_plugin.startup.mistral import PIXTRAL
from vllm_backend_plugin.startup.prefixes import has_disk_cache, unsupported_disk_cache
from vllm_backend_plugin.startup.speculation import unsupported_speculation
from vllm_backend_plugin.startup.splits import why_one_stage
from vllm_backend_plugin.startup.verdict import reads_checkpoint
from vllm_backend_plugin.weights.plan import plan_of
from vllm_backend_plugin.weights.schemes.config import METHOD_4_BITS

# These build, and then call those kernels outside any layer that we could replace.
_WRITTEN_IN_TRITON = ("BeamForCausalLM",)


def check_supported(config: VllmConfig) -> None:
    faults = [
        *_unsupported_options(config),
        *_unsupported_model(config.model_config),
        *_unsupported_for_speech(config),
        *_unsupported_split(config),
        *unsupported_speculation(config),
        *unsupported_disk_cache(config),
    ]
    if faults:
        raise RefusalError("vllm-backend-plugin does not support " + " Nor ".join(faults))


def _unsupported_options(config: VllmConfig) -> Iterator[str]:
    cache, offload, parallel = config.cache_config, config.offload_config, config.parallel_config
    mode = config.compilation_config.mode  # It is no CompilationMode unless the user has set it.
    flags = {
        "--fully-sharded-loras": config.lora_config and config.lora_config.fully_sharded_loras,
        "--kv-transfer-config": config.kv_transfer_config and not has_disk_cache(config),
        "--kv-offloading-size": cache.kv_offloading_size,
        "--kv-sharing-fast-prefill": cache.kv_sharing_fast_prefill,
        "--use-replayssm": cache.use_replayssm,
        "--enable-eplb": parallel.enable_eplb,
        "--cpu-offload-gb": offload.uva.cpu_offload_gb,
        "--enable-expert-parallel": parallel.enable_expert_parallel,
        "--decode-context-parallel-size": parallel.decode_context_parallel_size > 1,
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
        "--enable-dbo": parallel.enable_dbo,
        "--numa-bind": parallel.numa_bind,  # workers bind themselves
        "--distributed-executor-backend ray": parallel.use_ray,
        "--compilation-config": isinstance(mode, CompilationMode) and mode != CompilationMode.NONE,
    }
    for flag, value in flags.items():
        if value:
            yield f"{flag}. Leave it out."
    model, load = config.model_config, config.load_config
    if model.quantization and config.lora_config and config.lora_config.enable_embedding_modules:
        yield "--enable-lora-embedding-modules on a quantized model. Serve the model in float."
    if model.quantization and model.architecture == PIXTRAL:
        yield "quantizing a model with images in Mistral's own layout. Use its Hugging Face layout."
    if model.quantization and not plan_of(load):
        if not reads_checkpoint(load):
            yield f"--load-format {load.load_format} for a quantized model. Leave it out."
        if load.model_loader_extra_config:
            yield "--model-loader-extra-config for a quantized model. Leave it out."
    dtypes = PagedAttentionBackend.supported_kv_cache_dtypes
    if cache.cache_dtype not in dtypes:
        yield f"--kv-cache-dtype {cache.cache_dtype}. Use one of {', '.join(dtypes)}."
    if model.use_mla and cache.cache_dtype.startswith("int8"):
        yield "an int8 cache for latent attention, whose cache is compressed already. Leave it out."
    if cache.user_specified_block_size and cache.block_size % BLOCK_SIZE_STEP:
        yield f"--block-size {cache.block_size}. Use a multiple of {BLOCK_SIZE_STEP}."


def _unsupported_model(model: ModelConfig) -> Iterator[str]:
    family = find_family(model.hf_config)
    if family:
        yield from _unsupported_config(model, family)
    needs = {
        "an encoder with cross-attention": model.is_encoder_decoder and family is None,
        "Triton kernels of its own": model.architecture in _WRITTEN_IN_TRITON,
        "sparse attention": getattr(model.hf_text_config, "index_topk", None),
    }
    if missing := [feature for feature, needed in needs.items() if needed]:
        yield (
            f"{model.model}, which needs {' and '.join(missing)}. "
            "Serve a model from docs/models.md."
        )


def _unsupported_config(model: ModelConfig, family: Family) -> Iterator[str]:
    remedy = f"Serve a checkpoint that keeps to {family.name}'s usual config."
    for option in family.refused_options:
        if getattr(model.hf_text_config, option, None):
            yield f"{model.model}, because its config sets {option}. {remedy}"
    if family.definition is None:  # what the fused decoder cannot express keeps vLLM's forward
        return
    if model.model_impl not in ("auto", "vllm"):
        yield f"--model-impl {model.model_impl} for {model.model}. Leave it out."
    if cause := why_unfused(model.hf_config):
        yield f"{model.model}, because {cause}. {remedy}"


def _unsupported_for_speech(config: VllmConfig) -> Iterator[str]:
    model = config.model_config
    if not transcribes(model.hf_config):
        return
    if not model.get_multimodal_config().get_limit_per_prompt("audio"):
        yield "a speech model without audio. Leave out --language-model-only, or the limit of 0."
    if config.lora_config:
        yield "--enable-lora for a speech model. Merge the adapter into the checkpoint."
    if model.quantization == METHOD_4_BITS:
        yield "4 bits for a speech model, which is calibrated on too few tokens. Use int8."


def _unsupported_split(config: VllmConfig) -> Iterator[str]:
    layers = config.model_config.get_total_num_hidden_layers()
    factor = share_factor(config.model_config.hf_text_config)
    family = find_family(config.model_config.hf_config)
    if config.parallel_config.tensor_parallel_size > 1 and family and not family.tensor_parallel:
        yield f"tensor parallelism for {family.name}. Use --data-parallel-size."
    stages = config.parallel_config.pipeline_parallel_size
    if stages > 1 and (obstacle := why_one_stage(config.model_config)):
        yield f"pipeline stages for a model with {obstacle}. Use --tensor-parallel-size."
    for stage in range(stages if stages > 1 else 0):
        if not (held := stage_layers(layers, factor, stage, stages)):
            yield (
                f"a pipeline stage with no layers: stage {stage} would end where it starts, at "
                f"layer {held.start} of {layers}. Use a smaller --pipeline-parallel-size, or give "
                "each stage a layer in VLLM_PP_LAYER_PARTITION."
            )
