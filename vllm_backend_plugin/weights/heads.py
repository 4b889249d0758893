"""Loads drafting heads: the MTP head in the served checkpoint, or one that is published apart."""

import math
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn
from vllm.config import ModelConfig, SpeculativeConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.models.utils import PPMissingLayer

from vllm_backend_errors import RefusalError
from vllm_backend_models.bind import find_decoder
from vllm_backend_models.families import find_family
from vllm_backend_models.gguf.naming import is_gguf
from vllm_backend_models.heads.mtp import MtpModules
from vllm_backend_models.spec import Mtp
from vllm_backend_plugin.weights.float_loader import CheckpointLoader
from vllm_backend_plugin.weights.loader import QuantizedLoader
from vllm_backend_plugin.weights.plan import LoadPlan, loader_options, plan_of
from vllm_backend_plugin.weights.schemes.config import FLOAT_DTYPES
from vllm_backend_plugin.weights.schemes.smoothquant import SmoothQuantConfig
from vllm_backend_plugin.weights.sources.files import Headers, is_shard, open_shard

# Some heads repeat the model's two tables, and old ones their rotary's frequencies.
_UNUSED = ".embed_tokens.", ".shared_head.head.", ".rotary_emb."


def head_config(served: VllmConfig) -> VllmConfig:
    """Returns a copy of the config, so that the served model's cache leaves out a head's layers."""
    config = copy(served)
    config.compilation_config = registries = copy(served.compilation_config)
    registries.static_forward_context = dict(registries.static_forward_context)
    registries.static_all_moe_layers = list(registries.static_all_moe_layers)
    return config


class MtpLoader(QuantizedLoader):
    """Loads the MTP head from the files of the served model's load plan."""

    def __init__(self, served: VllmConfig, spec: Mtp, plan: LoadPlan) -> None:
        load, model = served.load_config, served.model_config
        arguments = replace(plan, quantized=True).engine_arguments(loader_options(load))
        super().__init__(replace(load, **arguments))
        self.config, self._spec = head_config(served), spec
        self._paths = spec.paths.after(model.hf_text_config.num_hidden_layers)
        self._headers: Headers = {}
        for file in filter(is_shard, self.weight_files(model.model, model.revision)):
            with self._open(file) as shard:
                own = filter(self._takes, shard.keys())
                self._headers |= {x: {"dtype": shard.get_slice(x).get_dtype()} for x in own}

    @classmethod
    def find(cls, served: VllmConfig) -> "MtpLoader | None":
        """Returns the loader of the checkpoint's head, if it has one."""
        family, plan = find_family(served.model_config.hf_config), plan_of(served.load_config)
        if not (family and family.mtp and plan):
            return None
        loader = cls(served, family.mtp, plan)
        projection = f"{loader._paths.projection}."
        return loader if any(name.startswith(projection) for name in loader._headers) else None

    def load_head(self, served: nn.Module) -> MtpModules:
        config = self.config
        family, decoder = find_decoder(served, config.model_config)
        layers = decoder.get_submodule(family.layers).children()
        self._layer_class = next(type(x) for x in layers if not isinstance(x, PPMissingLayer))
        is_float = all(each["dtype"] in FLOAT_DTYPES for each in self._headers.values())
        if is_float or not config.quant_config:
            config.quant_config = SmoothQuantConfig(float_modules=["*"])
        else:
            config.quant_config = config.quant_config.for_head(self._headers)
        with set_current_vllm_config(config):
            return self.load_model(config, config.model_config)

    def create_model(
        self, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = ""
    ) -> nn.Module:
        return MtpModules(self._spec, self._layer_class, vllm_config)

    def track_weights_loading(
        self, model: nn.Module, loaded_weights: set[str] | None, quantized: bool = False
    ) -> None:
        super().track_weights_loading(model, loaded_weights, True)  # or vLLM misses no linear

    def _open(self, file: Path) -> Any:
        if not is_gguf(file):
            return open_shard(file)
        from vllm_backend_plugin.weights.sources.gguf.tensors import GgufShard

        return GgufShard(file, self._paths)

    def _takes(self, name: str) -> bool:
        is_own = name.startswith(tuple(f"{path}." for path in self._paths))
        return is_own and not any(part in name for part in _UNUSED)


class SeparateHeadLoader(CheckpointLoader):
    """Loads a float head from its own checkpoint, as the model that vLLM has for it."""

    def __init__(self, served: VllmConfig, speculation: SpeculativeConfig) -> None:
        self.config = head_config(served)
        arguments = LoadPlan(quantized=False).engine_arguments()
        self.config.load_config = replace(served.load_config, **arguments)
        self.config.speculative_config, self.config.quant_config = speculation, None
        super().__init__(self.config.load_config)

    def load_head(self, served: nn.Module) -> nn.Module:
        with set_current_vllm_config(self.config):
            return self.load_model(self.config, self.config.speculative_config.draft_model_config)

    def load_weights(self, model: nn.Module, model_config: ModelConfig) -> None:
        """Refuses a checkpoint that lacks a tensor, which vLLM's heads do not all report."""
        floats = {
            name: each.data.view(-1)
            for name, each in model.named_parameters()
            if each.is_floating_point() and each.numel() and "embed_tokens" not in name
        }
        for each in floats.values():
            each[0] = math.nan
        try:
            super().load_weights(model, model_config)
        except (AssertionError, RuntimeError, ValueError) as error:
            raise RefusalError(
                f"The tensors of {model_config.model} do not fit its config ({error}). Copy or "
                "download it again."
            ) from error
        if missing := [name for name, each in floats.items() if each[0].isnan()]:
            raise RefusalError(
                f"{model_config.model} has no tensor for {missing[0]}. Copy or download it again."
            )
