from collections.abc import Callable
from typing import Any

from vllm_backend_models.families.qwen3_moe import has_experts
from vllm_backend_models.mixers.delta_net import DeltaNet
from vllm_backend_models.spec import Attention, Experts, Family, Layer, Mlp, Mtp, MtpPaths

_FULL = "full_attention"


def hybrid_layer(config: Any, kind: str, sparse: bool) -> Layer:
    gated = getattr(config, "attn_output_gate", True)
    attention = Attention(head_norms=("q_norm", "k_norm"), output_gate=gated)
    mixer = attention if kind == _FULL else DeltaNet()
    if not sparse:
        return Layer(mixer, Mlp(config.hidden_act))
    shared = Mlp(config.hidden_act, "mlp.shared_expert")
    return Layer(mixer, Experts(shared=shared, shared_gate="mlp.shared_expert_gate"))


def hybrid_mtp(is_sparse: Callable[[Any], bool]) -> Mtp:
    norms = "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden"
    return Mtp(
        lambda config: hybrid_layer(config, _FULL, is_sparse(config)),
        lambda layer_class, config, prefix: layer_class(config, _FULL, prefix),
        MtpPaths("mtp.layers.0", *norms, "mtp.fc", "mtp.norm"),
    )


FAMILY = Family(
    "Qwen3-Next",
    architectures=("Qwen3NextForCausalLM",),
    layer=lambda config, i: hybrid_layer(config, config.layer_types[i], has_experts(config, i)),
    mtp=hybrid_mtp(lambda config: has_experts(config, 0)),
)
