"""Removes what keeps some models off our experts."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from vllm.model_executor.models.utils import AutoWeightsLoader

from vllm_backend_plugin.patching import Method, PatchSet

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
    loader = AutoWeightsLoader(self)

    def load_expert(name: str, tensor: Any) -> Iterable[str] | None:
        return loader.load_weights([(name, tensor)]) if ".experts." in name else None

    return _load_with_override(load_expert, partial(original, self), weights)


UNGATED_PATCHES = PatchSet("vLLM refuses experts with no gate, unless it runs on a GPU.")


@UNGATED_PATCHES.wraps("vllm.model_executor.layers.fused_moe.config.FusedMoEConfig.__post_init__")
def _allow_ungated_experts(original: Method, self: Any) -> None:
    try:
        original(self)
    except NotImplementedError:  # That check comes last, so nothing is left undone.
        if self.is_act_and_mul:
            raise


BIAS_PATCHES = PatchSet(
    "vLLM drops a router's bias that is stored with the experts, as Laguna's is."
)


@BIAS_PATCHES.wraps("vllm.model_executor.layers.fused_moe.runner.moe_runner.MoERunner.load_weights")
def _load_routers_bias(original: Method, self: Any, weights: Iterable[tuple[str, Any]]) -> set[str]:
    def load_bias(name: str, tensor: Any) -> Iterable[str] | None:
        if name != "e_score_correction_bias":
            return None
        self.router.e_score_correction_bias.data.copy_(tensor)
        return [f"router.{name}"]

    return _load_with_override(load_bias, partial(original, self), weights)


def _load_with_override(
    load_one: Callable[[str, Any], Iterable[str] | None],
    load_rest: Callable[[Iterable[tuple[str, Any]]], Iterable[str]],
    weights: Iterable[tuple[str, Any]],
) -> set[str]:
    """Offers each tensor to `load_one`, and passes those that it declines to `load_rest`.

    `load_one` returns the names of the parameters that it has filled, or None to decline.
    """
    loaded: set[str] = set()

    def rest() -> Iterable[tuple[str, Any]]:
        for name, tensor in weights:
            if (filled := load_one(name, tensor)) is None:
                yield name, tensor
            else:
                loaded.update(filled)

    return set(load_rest(rest())) | loaded
