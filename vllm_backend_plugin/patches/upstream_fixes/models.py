"""Fixes what vLLM would compute wrongly for particular models."""

from collections.abc import Iterable
from copy import copy
from typing import Any

from torch import Tensor
from vllm.model_executor.models.utils import WeightsMapper

from vllm_backend_errors import RefusalError
from vllm_backend_models.building.model import DefinedModel
from vllm_backend_plugin.patching import Method, PatchSet
from vllm_backend_plugin.runtime.lora import paths_without_lora

GEMMA3N_PATCHES = PatchSet("vLLM's text-only Gemma3n never looks up its per-layer embeddings.")


@GEMMA3N_PATCHES.wraps("vllm.model_executor.models.gemma3n.Gemma3nForCausalLM.forward")
def _add_per_layer_embeddings(
    original: Method, self: Any, input_ids: Tensor, positions: Tensor, **kwargs: Any
) -> Any:
    embeddings = self.model.get_per_layer_input_embeddings(input_ids)
    kwargs["per_layer_inputs"] = embeddings.unflatten(-1, (self.config.num_hidden_layers, -1))
    return original(self, input_ids, positions, **kwargs)


COHERE_PATCHES = PatchSet(
    "Unlike transformers, vLLM widens Cohere's windows by a token, and scales the logits of its "
    "model with images."
)
_MODELS = "vllm.model_executor.models"


@COHERE_PATCHES.wraps(f"{_MODELS}.commandr.CohereAttention.__init__")
@COHERE_PATCHES.wraps(f"{_MODELS}.cohere2_moe.Cohere2MoeAttention.__init__")
def _narrow_window(original: Method, self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
    if getattr(config, "sliding_window", None):
        config = copy(config)
        config.sliding_window -= 1
    original(self, config, *args, **kwargs)


@COHERE_PATCHES.wraps(f"{_MODELS}.cohere2_vision.Cohere2VisionForConditionalGeneration.__init__")
def _leave_logits_unscaled(original: Method, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    self.language_model.logits_processor.scale = 1.0


QWEN3_MOE_PATCHES = PatchSet(
    "vLLM's Qwen3-MoE tells quantization too late, or never, that its dense MLPs fuse gate and up."
)


@QWEN3_MOE_PATCHES.wraps(f"{_MODELS}.qwen3_moe.Qwen3MoeForCausalLM.__init__")
def _list_fused_mlp(original: Method, self: Any, *, vllm_config: Any, prefix: str = "") -> None:
    fused = {"gate_up_proj": ["gate_proj", "up_proj"]}
    for owner in filter(None, (self, vllm_config.quant_config)):
        owner.packed_modules_mapping = owner.packed_modules_mapping | fused
    original(self, vllm_config=vllm_config, prefix=prefix)


MODERN_BERT_PATCHES = PatchSet(
    "vLLM's ModernBERT classifier does not say what it has loaded, which quantizing must know."
)


@MODERN_BERT_PATCHES.wraps(f"{_MODELS}.modernbert.ModernBertForSequenceClassification.load_weights")
def _return_loaded_names(original: Method, self: Any, weights: Iterable[tuple[str, Tensor]]) -> Any:
    original(self, given := list(weights))
    renaming = {"model.layers.": "model.encoder_layer.layers.", "head.": "pooling."}
    names = WeightsMapper(orig_to_new_prefix=renaming).apply_list([name for name, _ in given])
    return dict(self.named_parameters()).keys() & names


ADAPTER_PATCHES = PatchSet(
    "vLLM has no hook for an adapter that it has read, and drops the parts that fit no layer.",
    "worker",
)


@ADAPTER_PATCHES.wraps("vllm.lora.worker_manager.WorkerLoRAManager._load_adapter")
def _check_adapter(original: Method, self: Any, lora_request: Any) -> Any:
    adapter, model = original(self, lora_request), self._adapter_manager.model
    barred = tuple(f"{path}." for path in paths_without_lora(model))
    for name, weights in adapter.loras.items():
        if f"{name}.".startswith(barred):
            raise RefusalError(
                f"It changes {name}, and routed experts, cross-attention layers and image "
                "encoders take no LoRA, nor do some parts of other mixers. Merge the adapter "
                "into the checkpoint."
            )
        if isinstance(model, DefinedModel):
            weights.lora_b = model.lora_outputs(name, weights.lora_b)
    return adapter
