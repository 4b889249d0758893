"""The `granitemoe` architecture."""

from vllm_backend_models.families.granite.gguf import attention_only
from vllm_backend_models.families.llama.gguf import restore_adapter_order, restore_rotary_order
from vllm_backend_models.gguf.architecture import Architecture, expert_counts
from vllm_backend_models.gguf.tensor_names import ATTENTION, NORMS, mlp_names

_EXPERTS, _ROUTER = "block_sparse_moe.experts", "block_sparse_moe.router.layer"
MOE_NAMES = NORMS | ATTENTION | mlp_names(_EXPERTS, "_exps") | {"ffn_gate_inp": _ROUTER}
SAVED_AS = {"router.weight": "router.layer.weight"}


ARCHITECTURES = {
    "granitemoe": Architecture(
        {"granitemoe": "GraniteMoeForCausalLM"},
        MOE_NAMES,
        lambda settings: attention_only(settings) | expert_counts(settings, "num_local_experts"),
        restore_rotary_order,
        saved_as=SAVED_AS,
        restore_adapter=restore_adapter_order,
    )
}
