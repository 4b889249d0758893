"""Says how a model is best split among workers."""

import math
from itertools import pairwise

from vllm.config import ModelConfig

from vllm_backend_models.families import find_family
from vllm_backend_models.mixers.sharing_groups import share_factor
from vllm_backend_plugin.platform.scheduling import layer_weights
from vllm_backend_plugin.system import host

_HEAD_SHARE = 0.75
"""A prompt's tokens skip the head, so it counts for less than its weights."""


def stage_sizes(model: ModelConfig, stages: int) -> list[int] | None:
    """Returns each stage's layers, of which the last has fewer for the head's sake.

    vLLM splits the models that are not listed, since they may have other layers than the config's.
    """
    if find_family(model.hf_config) is None:
        return None
    head = model.get_vocab_size() * model.get_hidden_size() * (model.runner_type == "generate")
    layers, factor = model.get_total_num_hidden_layers(), share_factor(model.hf_text_config)
    return balanced_sizes(layers, _HEAD_SHARE * head / layer_weights(model), factor, stages)


def balanced_sizes(layers: int, head: float, factor: int, stages: int) -> list[int] | None:
    """The `head` counts in layers. Stages end between groups of `factor`, if there are enough."""
    factor = factor if math.ceil(layers / factor) >= stages else 1
    if (groups := math.ceil(layers / factor)) < stages:
        return None
    last = max(math.ceil(((layers + head) / stages - head) / factor), 1)
    earlier = max(groups - last, stages - 1)
    ends = [earlier * stage // (stages - 1) * factor for stage in range(stages)]
    return [end - start for start, end in pairwise([*ends, layers])]


def recommended_split(model: ModelConfig, weight_bytes: int = 0) -> dict[str, str]:
    """Returns the flags for this host, by what they are for. Each NUMA node gets one worker."""
    nodes = host.node_count()
    heads = model.model_arch_config.total_num_attention_heads
    sizes = [ranks for ranks in range(1, nodes + 1) if nodes % ranks == 0]
    most_ranks = max(ranks for ranks in sizes if heads % ranks == 0)
    # Half of a node's memory is left for the KV cache and the processes.
    room = host.total_memory() // nodes // 2
    workers = next((size for size in sizes if weight_bytes <= size * room), nodes)

    def flags(workers: int) -> str:
        ranks = max(size for size in sizes if workers % size == 0 and heads % size == 0)
        split = {"tensor": ranks, "pipeline": workers // ranks, "data": nodes // workers}
        given = [f"--{kind}-parallel-size {size}" for kind, size in split.items() if size > 1]
        return " ".join(given) or "one worker, which is the default"

    return {"for_latency": flags(max(most_ranks, workers)), "for_throughput": flags(workers)}


def wasted_nodes(model: ModelConfig, workers: int) -> str | None:
    """Returns a line on any NUMA nodes that this host's `workers` leave unused."""
    if workers >= (nodes := host.node_count()):
        return None
    waste = (
        f"One worker spans {nodes} NUMA nodes, and reads its weights at the rate of one"
        if workers == 1
        else f"{workers} workers leave {nodes - workers} of {nodes} NUMA nodes idle"
    )
    return f"{waste}. Try {recommended_split(model)['for_latency']}."
