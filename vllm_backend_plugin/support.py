"""Refuses at start-up, by name, what would otherwise fail at the first request or be ignored."""

from collections.abc import Iterator

from vllm.config import CompilationMode, ModelConfig, VllmConfig

from vllm_backend_plugin.attention import BLOCK_SIZE_STEP, PagedAttentionBackend


def check_supported(config: VllmConfig) -> None:
    faults = [*_unsupported_options(config), *_unsupported_model(config.model_config)]
    if faults:
        raise ValueError("vllm-backend-plugin does not support " + " Nor ".join(faults))


def _unsupported_options(config: VllmConfig) -> Iterator[str]:
    cache, offload = config.cache_config, config.offload_config
    flags = {
        "--enable-lora": config.lora_config,
        "--speculative-config": config.speculative_config,
        "--kv-transfer-config": config.kv_transfer_config,
        "--kv-offloading-size": cache.kv_offloading_size,
        "--kv-sharing-fast-prefill": cache.kv_sharing_fast_prefill,
        "--cpu-offload-gb": offload.uva.cpu_offload_gb,
        "--attention-backend": config.attention_config.backend,
        "--compilation-config": config.compilation_config.mode not in (None, CompilationMode.NONE),
    }
    for flag, value in flags.items():
        if value:
            yield f"{flag}. Leave it out."
    dtypes = PagedAttentionBackend.supported_kv_cache_dtypes
    if cache.cache_dtype not in dtypes:
        yield f"--kv-cache-dtype {cache.cache_dtype}. Use one of {', '.join(dtypes)}."
    if cache.user_specified_block_size and cache.block_size % BLOCK_SIZE_STEP:
        yield f"--block-size {cache.block_size}. Use a multiple of {BLOCK_SIZE_STEP}."


def _unsupported_model(model: ModelConfig) -> Iterator[str]:
    needs = {
        "multi-head latent attention (MLA)": model.use_mla,
        "state-space (Mamba) layers": model.is_hybrid or model.is_attention_free,
        "mixture-of-experts layers": model.is_moe,
        "an encoder with cross-attention": model.is_encoder_decoder,
        "image or audio input": model.is_multimodal_model,
        "pooling (embedding, scoring or classification)": model.runner_type == "pooling",
    }
    if missing := [feature for feature, needed in needs.items() if needed]:
        yield (
            f"{model.model}, which needs {' and '.join(missing)}. "
            "Serve a dense text-generation model."
        )
