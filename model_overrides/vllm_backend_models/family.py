"""How a model family is described."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


class NotExpressibleError(Exception):
    """The loaded model is not what its family describes, so it must keep vLLM's forward."""


@dataclass(frozen=True)
class Family:
    """Which attribute plays which role. The defaults are Llama's, so a family states the rest."""

    architectures: tuple[str, ...]

    # In the decoder.
    embedding: str = "embed_tokens"
    layers: str = "layers"
    final_norm: str = "norm"

    # In each layer.
    input_norm: str = "input_layernorm"
    qkv: str = "self_attn.qkv_proj"
    query_norm: str | None = None
    key_norm: str | None = None
    attention: str = "self_attn.attn"
    output: str = "self_attn.o_proj"
    post_norm: str = "post_attention_layernorm"
    gate_up: str = "mlp.gate_up_proj"
    down: str = "mlp.down_proj"

    activation: Callable[[Any], str] = lambda config: config.hidden_act
    """From the config, in transformers' words."""
    inexpressible_options: tuple[str, ...] = ()
    """Config keys that, when set, change the maths in a way that the roles do not show."""
