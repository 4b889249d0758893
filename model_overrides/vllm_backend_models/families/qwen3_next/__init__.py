from typing import Any

from vllm_backend_models.families.qwen3_moe import has_experts
from vllm_backend_models.mixers.delta_net import DeltaNet
from vllm_backend_models.spec import Attention, Experts, Family, Layer, Mlp


def hybrid_layer(config: Any, index: int, sparse: bool) -> Layer:
    gated = getattr(config, "attn_output_gate", True)
    attention = Attention(head_norms=("q_norm", "k_norm"), output_gate=gated)
    mixer = attention if config.layer_types[index] == "full_attention" else DeltaNet()
    if not sparse:
        return Layer(mixer, Mlp(config.hidden_act))
    shared = Mlp(config.hidden_act, "mlp.shared_expert")
    return Layer(mixer, Experts(shared=shared, shared_gate="mlp.shared_expert_gate"))


FAMILY = Family(
    "Qwen3-Next",
    architectures=("Qwen3NextForCausalLM",),
    layer=lambda config, index: hybrid_layer(config, index, has_experts(config, index)),
)
