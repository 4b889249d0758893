"""vLLM keeps the process groups of a process's first engine for all its later ones."""

from vllm.config import VllmConfig
from vllm.distributed import parallel_state


def drop_groups_without_experts(config: VllmConfig) -> None:
    """Has vLLM make its groups again if an earlier model needed none for experts."""
    if config.model_config.is_moe and parallel_state._EP is None:
        parallel_state.destroy_model_parallel()
