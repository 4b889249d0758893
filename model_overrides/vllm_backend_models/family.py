"""How a model family is described."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple


class NotExpressibleError(Exception):
    """The loaded model is not what its family describes, so it must keep vLLM's forward."""


class Routing(NamedTuple):
    """The `route` op's settings."""

    top_k: int
    renormalize: bool


@dataclass(frozen=True)
class Family:
    """Which attribute plays which role. The defaults are Llama's, so a family states the rest."""

    architectures: tuple[str, ...]
    definition: str | None = None
    """If vLLM cannot build the family, its class in `definitions`."""

    # In the decoder.
    embedding: str = "embed_tokens"
    layers: str = "layers"
    final_norm: str = "norm"

    # In each layer.
    input_norm: str = "input_layernorm"
    qkv: str = "self_attn.qkv_proj"
    sharing_query: str | None = None
    """In place of `qkv`, in the layers that use an earlier layer's keys and values."""
    query_norm: str | None = None
    key_norm: str | None = None
    norm_after_rotary: bool = False
    attention: str = "self_attn.attn"
    output: str = "self_attn.o_proj"
    post_norm: str = "post_attention_layernorm"
    mlp: str = "mlp"

    # In place of `mlp`, in the layers that have a router.
    routing: Callable[[Any, int], Routing] | None = None
    """From the config and the layer's index."""
    router: str = "mlp.gate"
    experts: str = "mlp.experts"
    shared_expert: str | None = None

    # In each MLP and each expert.
    gate_up: str = "gate_up_proj"
    down: str = "down_proj"

    activation: Callable[[Any], str] = lambda config: config.hidden_act
    """From the config, in transformers' words."""
    inexpressible_options: tuple[str, ...] = ()
    """Config keys that, when set, change the maths in a way that the roles do not show."""
