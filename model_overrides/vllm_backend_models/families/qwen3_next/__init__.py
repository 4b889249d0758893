from typing import Any

from vllm_backend_models.mixers.delta_net import DeltaNet
from vllm_backend_models.spec import Attention, Family, Layer, Mixture, Mlp


def hybrid_layer(config: Any, index: int, sparse: bool) -> Layer:
    gated = getattr(config, "attn_output_gate", True)
    attention = Attention(head_norms=("q_norm", "k_norm"), output_gate=gated)
    mixer = attention if config.layer_types[index] == "full_attention" else DeltaNet()
    if not sparse:
        return Layer(mixer, Mlp(config.hidden_act))
    shared = Mlp(config.hidden_act, "mlp.shared_expert")
    return Layer(mixer, Mixture(shared=shared, shared_gate="mlp.shared_expert_gate"))


def _layer(config: Any, index: int) -> Layer:
    sparse = index not in config.mlp_only_layers and (index + 1) % config.decoder_sparse_step == 0
    return hybrid_layer(config, index, sparse and config.num_experts > 0)


FAMILY = Family("Qwen3-Next", architectures=("Qwen3NextForCausalLM",), layer=_layer)
