"""The modules that follow the transformer: the pooling, and then layers on the pooled vector."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from vllm_backend_plugin.weights.sources.sentence_transformers.files import (
    Module,
    Settings,
    SideFiles,
)


def _weighted_mean(states: Tensor, first: int) -> Tensor:
    weights = torch.arange(first + 1, first + 1 + len(states)).to(states)
    return (states * weights[:, None]).sum(0) / weights.sum()


MODES: dict[str, Callable[[Tensor, int], Tensor]] = {
    "cls": lambda states, _: states[0],
    "max": lambda states, _: states.amax(0),
    "mean": lambda states, _: states.mean(0),
    "mean_sqrt_len_tokens": lambda states, _: states.sum(0) / len(states) ** 0.5,
    "weightedmean": _weighted_mean,
    "lasttoken": lambda states, _: states[-1],
}
"""The pooling functions. Each takes the pooled tokens' states, and the first one's position."""

# Older files have a switch for each mode, and their vectors are joined in this order.
_SWITCHES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_POOLED = "sentence_embedding"
_WIRING = "module_input_name", "module_output_name"


@dataclass(frozen=True)
class Pooling:
    modes: tuple[str, ...]
    """The pooling modes, whose vectors are concatenated."""
    include_prompt: bool

    @property
    def needs_every_token(self) -> bool:
        return self.modes != ("lasttoken",)

    @classmethod
    def read(cls, files: SideFiles, module: Module) -> "Pooling":
        settings = files.settings(module.file("config.json"), required=True)
        sizes = "embedding_dimension", "word_embedding_dimension"
        settings.require_only("pooling_mode", "include_prompt", *sizes, *_SWITCHES)
        if (modes := settings.values.get("pooling_mode")) is None:
            modes = [mode for key, mode in _SWITCHES.items() if settings.get(key, bool)] or "mean"
        modes = modes if isinstance(modes, list) else [modes]
        if not modes or not all(isinstance(mode, str) and mode in MODES for mode in modes):
            raise settings.unsupported("pooling_mode")
        return cls(tuple(modes), settings.get("include_prompt", bool, True))


# The attributes of these layers are named as their stored weights are.
class Dense(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        sizes = settings.size("in_features"), settings.size("out_features")
        self.linear = nn.Linear(*sizes, bias=settings.get("bias", bool, True))
        self.activation_function = (activation(settings, "activation_function") or nn.Tanh)()
        self.residual: nn.Module | None = None
        if settings.get("use_residual", bool):
            self.residual = nn.Identity() if sizes[0] == sizes[1] else nn.Linear(*sizes, bias=False)

    def forward(self, vector: Tensor) -> Tensor:
        output = self.activation_function(self.linear(vector))
        return output if self.residual is None else output + self.residual(vector)


class LayerNorm(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(settings.size("dimension"))

    def forward(self, vector: Tensor) -> Tensor:
        return self.norm(vector)


class Normalize(nn.Module):
    def __init__(self, _settings: Settings) -> None:
        super().__init__()

    def forward(self, vector: Tensor) -> Tensor:
        return functional.normalize(vector, dim=-1)


LAYERS: dict[str, Callable[[Settings], nn.Module]] = {
    each.__name__: each for each in (Dense, LayerNorm, Normalize)
}


def build_layer(files: SideFiles, module: Module) -> nn.Module:
    """Builds a layer on the meta device, with no weights, which checks its settings."""
    settings = files.settings(module.file("config.json"), required=module.kind != "Normalize")
    for key in _WIRING:
        settings.require(key, _POOLED)
    with torch.device("meta"):
        return LAYERS[module.kind](settings)


def load_layer(files: SideFiles, module: Module) -> nn.Module:
    layer = build_layer(files, module)
    if expected := {name: each.shape for name, each in layer.state_dict().items()}:
        weights = files.weights(module)
        if {name: each.shape for name, each in weights.items()} != expected:
            raise files.damaged(module.file("config.json"), "does not fit the weights beside it")
        layer.load_state_dict(weights, assign=True)
    return layer.float().eval().requires_grad_(False)


def activation(settings: Settings, key: str) -> type[nn.Module] | None:
    """Returns the class that `key` names. Only torch's own are taken, so no file runs code."""
    if (name := settings.get(key, str)) is None:
        return None
    found = getattr(nn, name.rpartition(".")[2], None) if name.startswith("torch.nn.") else None
    needs_sizes = nn.MultiheadAttention, nn.Threshold
    is_activation = getattr(found, "__module__", "") == nn.Tanh.__module__
    if not (found is nn.Identity or is_activation) or found in needs_sizes:
        raise settings.unsupported(key)
    return found
