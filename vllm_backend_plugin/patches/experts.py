"""Removes what keeps some models off our experts."""

from collections.abc import Iterable
from typing import Any

from vllm.model_executor.models.utils import AutoWeightsLoader

from vllm_backend_plugin.patches.registry import Method, PatchSet

EXPERT_PATCHES = PatchSet(
    "Granite 4's loader finds an expert's tensor only if vLLM's own formats have its name.",
    "worker",
)


@EXPERT_PATCHES.wraps(
    "vllm.model_executor.models.granitemoehybrid.GraniteMoeHybridModel.load_weights"
)
def _load_experts_by_their_layers(
    original: Method, self: Any, weights: Iterable[tuple[str, Any]]
) -> set[str]:
    loaded: set[str] = set()
    loader = AutoWeightsLoader(self)

    def others() -> Iterable[tuple[str, Any]]:
        for name, tensor in weights:
            if ".experts." in name:
                loaded.update(loader.load_weights([(name, tensor)]))
            else:
                yield name, tensor

    return original(self, others()) | loaded


UNGATED_PATCHES = PatchSet("vLLM refuses experts with no gate, unless it runs on a GPU.")


@UNGATED_PATCHES.wraps("vllm.model_executor.layers.fused_moe.config.FusedMoEConfig.__post_init__")
def _allow_ungated_experts(original: Method, self: Any) -> None:
    try:
        original(self)
    except NotImplementedError as error:  # That check comes last, so nothing is left undone.
        if "is_act_and_mul" not in str(error):
            raise


BIAS_PATCHES = PatchSet(
    "vLLM drops a router's bias that is stored with the experts, as Laguna's is."
)


@BIAS_PATCHES.wraps("vllm.model_executor.layers.fused_moe.runner.moe_runner.MoERunner.load_weights")
def _load_routers_bias(original: Method, self: Any, weights: Iterable[tuple[str, Any]]) -> set[str]:
    loaded = set()

    def others() -> Iterable[tuple[str, Any]]:
        for name, tensor in weights:
            if name == "e_score_correction_bias":
                self.router.e_score_correction_bias.data.copy_(tensor)
                loaded.add(f"router.{name}")
            else:
                yield name, tensor

    return set(original(self, others())) | loaded
