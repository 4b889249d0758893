"""Rounds a drafting head to int8. It needs no calibration, since no answer depends on it."""

from typing import Any, NamedTuple

from torch import nn
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

from vllm_backend_errors import RefusalError
from vllm_backend_models.roles import NotExpressibleError
from vllm_backend_ops.formats.weight import Weight
from vllm_backend_plugin.conversion.calibration import uncalibrated
from vllm_backend_plugin.conversion.kept_float import sensitive_layers
from vllm_backend_plugin.conversion.weights import NamedTensors, quantized_tensors
from vllm_backend_plugin.weights.heads import MtpLoader

logger = init_logger(f"vllm.{__name__}")


def mtp_tensors(model: nn.Module, config: VllmConfig, ranks: int) -> NamedTensors:
    """Yields the quantized tensors of the float model's MTP head, if it has one that loads."""
    try:
        if not (loader := MtpLoader.find(config)):
            return
        head = loader.load_head(model)
    except (RefusalError, NotExpressibleError) as cause:
        logger.warning("The MTP head is left out. %s", cause)
        return
    layers = {name: each for name, each in _float_linears(head).items() if each.quant_config}
    transforms = {name: uncalibrated(name, layer, ranks) for name, layer in layers.items()}
    with set_current_vllm_config(loader.config):
        stored = loader.get_all_weights(config.model_config, head)
        yield from quantized_tensors(head, stored, layers, transforms)


class _Rounded(NamedTuple):
    """Takes the place of a float layer's quantization method, for the fused decoder to bind."""

    weight: Weight

    def loaded_weight(self) -> Weight:
        return self.weight


def round_in_memory(head: nn.Module) -> None:
    """Replaces the weights that a loaded head has in float."""
    for name, layer in _float_linears(head).items():
        layer.quant_method = _Rounded(uncalibrated(name, layer).int8_weight(layer.weight))
        layer.weight.data = layer.weight.new_empty(0)


def _float_linears(head: nn.Module) -> dict[str, Any]:
    kept = sensitive_layers(head)
    return {
        f"{name}.weight": layer
        for name, layer in head.named_modules()
        if isinstance(layer, LinearBase)
        and isinstance(layer.quant_method, UnquantizedLinearMethod)
        and layer not in kept
    }
