"""Builds a model as a worker would, but with no weights, since some refusals show only then."""

import copy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory

import torch.distributed
from vllm.config import ParallelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import (
    destroy_distributed_environment,
    destroy_model_parallel,
    ensure_model_parallel_initialized,
    init_distributed_environment,
    model_parallel_is_initialized,
)
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.encoder_budget import MultiModalBudget
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.utils.torch_utils import set_default_torch_dtype

from vllm_backend_models.layers.checks import check_layers
from vllm_backend_models.layers.registration import register_layers
from vllm_backend_plugin.runtime.attention_checks import check_attention
from vllm_backend_plugin.runtime.process_groups import drop_groups_without_experts
from vllm_backend_plugin.startup.schemes import is_to_be_converted
from vllm_backend_plugin.system.network import loopback_unless_hosts_differ
from vllm_backend_plugin.weights.schemes.smoothquant import SmoothQuantConfig


def build_without_weights(config: VllmConfig) -> None:
    """Builds and checks the model. Its parameters are never touched, so they take no memory."""
    cached_tokenizer_from_config(config.model_config)
    if config.model_config.supports_multimodal_inputs:  # This loads its processor.
        MultiModalBudget(config, MULTIMODAL_REGISTRY, enable_cache=False)
    if torch.distributed.is_initialized() and not model_parallel_is_initialized():
        return  # the user's own process group leaves no room for ours; the worker will tell
    trial = copy.deepcopy(config)
    trial.parallel_config = ParallelConfig()
    if is_to_be_converted(config):  # a conversion starts from the float model
        trial.quant_config = SmoothQuantConfig(float_modules=["*"])
    register_layers()
    with (
        torch.random.fork_rng(devices=[]),
        set_current_vllm_config(trial),
        _one_rank(trial),
        set_default_torch_dtype(trial.model_config.dtype),
    ):
        check_layers(model := initialize_model(trial), trial.model_config)
        check_attention(model, trial.model_config)


@contextmanager
def _one_rank(config: VllmConfig) -> Iterator[None]:
    if model_parallel_is_initialized():  # an engine is running in this process
        if torch.distributed.get_world_size() == 1:
            drop_groups_without_experts(config)
            ensure_model_parallel_initialized(1, 1)
        yield
        return
    hook = sys.excepthook  # torch would leave one that writes a rank before each line.
    with TemporaryDirectory() as folder, loopback_unless_hosts_differ(config.parallel_config):
        try:
            init_distributed_environment(1, 0, f"file://{folder}/rendezvous", 0, "gloo")
            ensure_model_parallel_initialized(1, 1)
            yield
        finally:
            destroy_model_parallel()
            destroy_distributed_environment()
            sys.excepthook = hook
