"""How a family describes its model. The defaults are Llama's, so a family states only the rest."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from vllm_backend_models.blocks.mlp import Mlp
from vllm_backend_models.blocks.norm import Join, NoNorm, Norm, norm
from vllm_backend_models.blocks.summed_embeddings import SummedEmbeddings
from vllm_backend_models.experts import Experts
from vllm_backend_models.fused import FusedLayer, Mixer
from vllm_backend_models.mixers.attention import Attention
from vllm_backend_models.roles import Binder, NotExpressibleError
from vllm_backend_models.towers import Tower

__all__ = [
    "Attention",
    "Experts",
    "Family",
    "Layer",
    "MixerSpec",
    "Mlp",
    "Mtp",
    "MtpPaths",
    "Prompts",
    "Residual",
    "Tower",
]


class MixerSpec(Protocol):
    def bind(self, binder: Binder, layer: nn.Module) -> Mixer: ...


class Spec(Protocol):
    def bind(self, binder: Binder, layer: nn.Module) -> Callable[..., Tensor]: ...


@dataclass(frozen=True)
class Residual:
    """Says how each branch of a layer joins the residual."""

    parallel: bool = False
    """Both branches start from the layer's input."""
    after_norm: bool = False
    """The residual is the norm's output, and not its input."""
    branch_scale: float = 1.0
    scale: float = 1.0


@dataclass(frozen=True)
class Layer:
    """Describes one layer. Its strings, and those of its parts, are paths from that layer."""

    mixer: MixerSpec
    feed_forward: Spec
    input_norm: str | None = "input_layernorm"
    post_norm: str | None = "post_attention_layernorm"
    mixer_output_norm: str | None = None
    feed_forward_output_norm: str | None = None
    residual: Residual = Residual()
    ending: Spec | None = None
    """A last step, bound to a function of the batch and the layer's output."""

    def bind(self, binder: Binder, layer: nn.Module) -> Any:
        """Returns a `FusedLayer`. A subclass may return any function that is called like one."""

        def join(output_norm: str | None) -> Join | None:
            scales = self.residual.branch_scale, self.residual.scale
            joined = Join(norm(binder.claim(layer, output_norm)) if output_norm else None, *scales)
            return None if joined == Join() else joined

        def before(branch: Any, path: str | None) -> Norm | NoNorm:
            if path is None:
                return NoNorm()
            fuses = not self.residual.after_norm  # A residual must stay in float.
            return norm(binder.claim(layer, path), branch.int8_input if fuses else None)

        mixer, feed_forward = self.mixer.bind(binder, layer), self.feed_forward.bind(binder, layer)
        return FusedLayer(
            before(mixer, self.input_norm),
            mixer,
            before(feed_forward, self.post_norm),
            feed_forward,
            self.residual.after_norm,
            self.residual.parallel,
            join(self.mixer_output_norm),
            join(self.feed_forward_output_norm),
            self.ending.bind(binder, layer) if self.ending else None,
        )


@dataclass(frozen=True)
class Prompts:
    """States what a family demands of its prompts."""

    whole: bool = False
    """Whether prompt tokens see later ones, which rules out chunking and prefix caching."""
    ending: Callable[[Any], list[int]] = lambda _: []
    check: Callable[[Any, Sequence[int], int], None] = lambda *_: None
    """Validates a prompt, given the whole config, the tokens and the number of images."""
    longest_sound: Callable[[Any], float] | None = None
    """Returns the seconds of audio after which transformers' processor truncates."""


class MtpPaths(NamedTuple):
    """Names an MTP head's modules in a checkpoint. `{}` stands for the model's count of layers."""

    layer: str = "model.layers.{}"
    embedding_norm: str = "model.layers.{}.enorm"
    state_norm: str = "model.layers.{}.hnorm"
    projection: str = "model.layers.{}.eh_proj"
    final_norm: str = "model.layers.{}.shared_head.norm"

    def after(self, layers: int) -> "MtpPaths":
        return MtpPaths(*(path.format(layers) for path in self))


@dataclass(frozen=True)
class Mtp:
    """Describes the multi-token prediction head that a family's checkpoints may hold."""

    layer: Callable[[Any], Layer]
    """Returns the spec of its one layer, from the text model's config."""
    build_layer: Callable[[type, Any, str], Any]
    """Builds that layer, from the class of the model's own layers, a `VllmConfig` and a prefix."""
    paths: MtpPaths = field(default_factory=MtpPaths)


@dataclass(frozen=True)
class Family:
    name: str
    architectures: tuple[str, ...]
    layer: Callable[[Any, int], Layer] = lambda cfg, _: Layer(Attention(), Mlp(cfg.hidden_act))
    """Returns a layer's spec, from the text model's config and the layer's index."""
    layer_count: str = "num_hidden_layers"

    decoder: str = "model"
    other_decoders: tuple[str, ...] = ()
    """Where the decoder lies under the family's other heads. An empty path is the model itself."""
    # These three are paths from the decoder.
    embedding: str = "embed_tokens"
    layers: str = "layers"
    final_norm: str | None = "norm"
    embedding_scale: Callable[[Any], float] = lambda _: 1.0
    state_divisor: Callable[[Any], float] = lambda _: 1.0
    """Gives what vLLM's outer forward divides the last states by, before the head."""
    summed_embeddings: SummedEmbeddings | None = None
    """Replaces `embedding` where a token's embedding is a sum over several tables."""
    encoders: tuple[str, ...] = ()
    """The paths of the image and audio encoders. All but their `tower` stay in float."""
    tower: Tower | None = None
    prompts: Prompts = Prompts()
    sampling_rules: str | None = None
    """Names a logits processor, as `module:class`, that applies to every request."""
    layer_inputs_argument: str = ""
    """The keyword by which vLLM's outer model passes `Batch.layer_inputs` to the decoder."""
    layer_inputs: Callable[[Binder], Any] = lambda _: None
    """Binds a function that computes `Batch.layer_inputs` from the batch and its embeddings."""
    mtp: Mtp | None = None
    assistant: str | None = None
    """Names the function, as `module:name`, that binds a drafting head which is published apart."""

    definition: str | None = None
    """Names its `DefinedModel`, as `module:class`, if vLLM cannot build the family on our ops."""
    reranker_definition: str | None = None
    """Takes its place for an encoder that classifies passages, whose class vLLM tells apart."""
    config_class: Any = None
    """Its `PlainConfig`, if transformers has none."""
    amend_config: Mapping[str, Callable[[Any], None]] = field(default_factory=dict)
    """Functions that change a config before vLLM reads it, by `model_type`."""
    vllm_ignores_layer_types: bool = False
    """If set, a config with a window in only some layers is built on transformers' modules."""
    inexpressible_options: tuple[str, ...] = ()
    """Config keys that, when set, change the maths in a way that the specs do not show."""
    refused_options: tuple[str, ...] = ()
    """Config keys that are refused when set, since vLLM's own forward would ignore them too."""
    one_stage_options: tuple[str, ...] = ()
    """Config keys that tie layers together in a way that pipeline stages cannot follow."""
    tensor_parallel: bool = True
    """False if vLLM's class does not shard its layers correctly."""

    def layer_specs(self, config: Any) -> list[Layer]:
        """Returns each layer's spec. Raises a NotExpressibleError if the config does not fit."""
        for option in self.inexpressible_options:
            if getattr(config, option, None):
                raise NotExpressibleError(f"its config sets {option}")
        return [self.layer(config, index) for index in range(getattr(config, self.layer_count))]
