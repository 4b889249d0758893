"""Calibrates a float model in an engine of its own, and writes its int8 weights."""

from collections.abc import Iterator
from dataclasses import asdict
from itertools import starmap
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm
from vllm import LLM
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.linear import LinearBase, RowParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader.base_loader import get_bound_model_loader
from vllm.model_executor.models.mistral import MistralForCausalLM

from vllm_backend_plugin.quantization.calibration import LONGEST_SAMPLE, input_peaks
from vllm_backend_plugin.quantization.config import SmoothQuantConfig
from vllm_backend_plugin.quantization.recipe import InputTransform
from vllm_backend_plugin.quantization.shards import write_shards
from vllm_backend_plugin.quantization.source import Source

NamedTensors = Iterator[tuple[str, Tensor]]


def convert(source: Source, folder: Path, tensor_parallel_size: int = 1) -> None:
    """The engine must run in this process: VLLM_ENABLE_V1_MULTIPROCESSING=0."""
    # With every layer left in float, vLLM still shows which ones it lets us quantize.
    all_float = {"quantization_config": SmoothQuantConfig(float_modules=["*"]).to_dict()}
    llm = LLM(
        **asdict(source) | {"hf_overrides": source.hf_overrides | all_float},
        enforce_eager=True,  # a replayed step would pass the observers by
        max_num_seqs=1,
        max_num_batched_tokens=LONGEST_SAMPLE,
        enable_chunked_prefill=True,
        enable_prefix_caching=False,
        use_tqdm_on_load=False,
        model_loader_extra_config={"enable_weights_track": True},  # refuses missing tensors
    )
    try:
        (model,) = llm.apply_model(lambda model: model)
        peaks = input_peaks(llm)
        with set_current_vllm_config(llm.llm_engine.vllm_config), torch.no_grad():
            checkpoint = get_bound_model_loader(model).get_all_weights(llm.model_config, model)
            if isinstance(model, MistralForCausalLM):
                # In Mistral's own format, vLLM reorders rows, but only under the name `weight`.
                checkpoint = starmap(model.maybe_remap_mistral, checkpoint)
            write_shards(_quantize(model, checkpoint, peaks, tensor_parallel_size), folder)
    finally:
        llm.llm_engine.engine_core.shutdown()


def _quantize(
    model: Any, checkpoint: NamedTensors, peaks: dict[int, Tensor], tensor_parallel_size: int
) -> NamedTensors:
    """The checkpoint's tensors under their own names, with each linear's weight replaced."""
    layers = {
        f"{name}.weight": layer
        for name, layer in model.named_modules()
        if isinstance(layer, LinearBase | ParallelLMHead) and layer.quant_config is not None
    }
    transforms = {}
    for name, layer in layers.items():
        shards = tensor_parallel_size if isinstance(layer, RowParallelLinear) else 1
        seen = peaks.get(layer.weight.data_ptr())
        if seen is not None and not (seen.isfinite().all() and layer.weight.isfinite().all()):
            raise ValueError(
                f"{name}, or its input during calibration, is not finite. Check the checkpoint; "
                "if it is float16, try --dtype bfloat16."
            )
        transforms[name] = InputTransform.fit(layer.weight, seen, shards)

    def replaced(name: str, target: str, weight: Tensor) -> NamedTensors:
        for suffix, tensor in transforms[target].quantize(weight).items():
            yield name.removesuffix("weight") + suffix, tensor

    pending = dict(layers)
    with tqdm(desc="Quantizing", total=len(layers), unit="layer", smoothing=0) as progress:
        for name, tensor in checkpoint:
            # vLLM renames and fuses tensors. Loading one again tells where it went.
            targets = model.load_weights([(name, tensor)])
            if target := next((each for each in targets if each in layers), None):
                yield from replaced(name, target, _as_loaded(name, tensor, layers[target]))
                progress.update(pending.pop(target, None) is not None)
            elif targets:
                yield name, tensor
        for name, layer in pending.items():
            if not isinstance(layer, ParallelLMHead):
                raise ValueError(_cannot_follow(name))
            yield from replaced(name, name, layer.weight[: layer.org_vocab_size])  # it is tied
            progress.update()


def _as_loaded(name: str, tensor: Tensor, layer: nn.Module) -> Tensor:
    """As [outputs, inputs]: GPT-2, for one, stores its weights transposed."""
    weight = layer.get_parameter("weight")
    for candidate in (tensor, tensor.T):
        if candidate.shape[1] == weight.shape[1]:
            # Fusing and reordering keep a row whole; anything else changes its values.
            row = candidate[len(candidate) // 2].to(weight.dtype)
            suspects = weight[weight[:, 0] == row[0]]
            if (suspects == row).all(dim=1).any():
                return candidate
    raise ValueError(_cannot_follow(name))


def _cannot_follow(name: str) -> str:
    return (
        f"vLLM changes {name} as it loads it, so a quantized copy would not load rightly. "
        "Serve this model without --quantization."
    )
