"""Says how a model is best split among workers."""

import math
from itertools import accumulate, pairwise

from vllm.config import ModelConfig

from vllm_backend_models.families import find_family
from vllm_backend_models.sharing_groups import share_factor
from vllm_backend_plugin.startup.scheduling import layer_weights, recurrent_layers
from vllm_backend_plugin.system import host

_ONE_WORKER = "one worker, which is the default"
_HEAD_SHARE = 0.75
"""The head's cost relative to its size. It is below 1 because prompt tokens skip the head."""


def stage_sizes(model: ModelConfig, stages: int) -> list[int] | None:
    """Returns each stage's layers, of which the last has fewer for the head's sake.

    vLLM splits the models that are not listed, since they may have other layers than the config's.
    """
    if find_family(model.hf_config) is None:
        return None
    head = model.get_vocab_size() * model.get_hidden_size() * (model.runner_type == "generate")
    layers, factor = model.get_total_num_hidden_layers(), share_factor(model.hf_text_config)
    sizes = balanced_sizes(layers, _HEAD_SHARE * head / layer_weights(model), factor, stages)
    if sizes and model.is_hybrid:  # vLLM needs a recurrent layer in every stage.
        recurrent, ends = recurrent_layers(model), [0, *accumulate(sizes)]
        if not all(recurrent.intersection(range(*each)) for each in pairwise(ends)):
            return None
    return sizes


def balanced_sizes(layers: int, head: float, factor: int, stages: int) -> list[int] | None:
    """Splits the layers evenly, with a head that costs as much as `head` layers.

    Stages end between groups of `factor` layers, if there are enough groups.
    """
    factor = factor if math.ceil(layers / factor) >= stages else 1
    if (groups := math.ceil(layers / factor)) < stages:
        return None
    last = math.ceil(((layers + head) / stages - head) / factor)
    earlier = groups - min(max(last, 1), groups // stages)
    ends = [earlier * stage // (stages - 1) * factor for stage in range(stages)]
    return [end - start for start, end in pairwise([*ends, layers])]


def recommended_split(model: ModelConfig, weight_bytes: int = 0) -> dict[str, str]:
    """Returns the flags for this host, by what they are for. Each NUMA node gets one worker."""
    nodes = host.node_count()
    sizes = [size for size in range(1, nodes + 1) if nodes % size == 0]
    rank_counts = [ranks for ranks in sizes if _supports_tp_size(model, ranks)]
    # Half of a node's memory is left for the KV cache and the processes.
    room = host.total_memory() // nodes // 2
    least_workers = next((size for size in sizes if weight_bytes <= size * room), nodes)

    def flags(workers: int) -> str:
        ranks = max(each for each in rank_counts if workers % each == 0)
        if workers > ranks and why_one_stage(model):
            return _ONE_WORKER
        split = {"tensor": ranks, "pipeline": workers // ranks, "data": nodes // workers}
        given = [f"--{kind}-parallel-size {size}" for kind, size in split.items() if size > 1]
        return " ".join(given) or _ONE_WORKER

    return {
        "for_latency": flags(max(*rank_counts, least_workers)),
        "for_throughput": flags(least_workers),
    }


def why_one_stage(model: ModelConfig) -> str | None:
    """Names what the model has that pipeline stages cannot follow."""
    if model.is_encoder_decoder:
        return "cross-attention"
    if not model.registry.is_pp_supported_model(model.architectures, model):
        return "a class that vLLM cannot split into them"
    family = find_family(model.hf_config)
    options = family.one_stage_options if family else ()
    return next((each for each in options if getattr(model.hf_text_config, each, None)), None)


def _supports_tp_size(model: ModelConfig, ranks: int) -> bool:
    if (family := find_family(model.hf_config)) and not family.tensor_parallel:
        return ranks == 1
    config, kv_heads = model.hf_text_config, model.get_total_num_kv_heads()
    shared_out = [model.model_arch_config.total_num_attention_heads]
    shared_out += [kv_heads] if ranks % max(kv_heads, 1) else []  # Fewer are copied instead.
    keys = "intermediate_size", "moe_intermediate_size", "linear_num_key_heads", "mamba_n_heads"
    keys_in_int8 = ["mamba_n_groups"] if model.quantization else []
    shared_out += [getattr(config, key, None) for key in (*keys, *keys_in_int8)]
    return all(count % ranks == 0 for count in shared_out if isinstance(count, int))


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
