"""GPT-OSS, whose checkpoints stack the experts, and alternate each one's gate and up."""

from typing import Any

from vllm_backend_models.blocks.experts import ExpertList
from vllm_backend_models.blocks.routing import Routing
from vllm_backend_models.building.layer import LayerBuilder
from vllm_backend_models.building.model import DefinedModel
from vllm_backend_models.building.spec_model import NamedTensors
from vllm_backend_models.families.gpt_oss import mxfp4
from vllm_backend_models.families.gpt_oss.stacks import each_expert, is_stacked
from vllm_backend_models.roles import NotExpressibleError
from vllm_backend_models.spec import Attention, Experts, Family, Layer


def _layer(config: Any, _: int) -> Layer:
    alpha, limit = config.swiglu_alpha, config.swiglu_limit
    if (alpha, limit) != (1.702, 7):
        raise NotExpressibleError(f"no fused op has swiglu with alpha {alpha} and limit {limit}")
    return Layer(Attention(), Experts(router="mlp.router"))


FAMILY = Family(
    "GPT-OSS",
    architectures=("GptOssForCausalLM",),
    layer=_layer,
    definition=f"{__name__}:GptOssForCausalLM",
    amend_config={"gpt_oss": mxfp4.set_aside},
)


class GptOssForCausalLM(DefinedModel):
    family = FAMILY

    def build_layer(self, builder: LayerBuilder, index: int) -> None:
        config, heads = self.config, self.config.num_attention_heads
        sinks = builder.split_parameter("self_attn.sinks", builder.share(heads, "query heads"))
        window = config.sliding_window if config.layer_types[index] == "sliding_attention" else None
        biases = dict.fromkeys(["bias", "output_bias"], config.attention_bias)
        sizes = heads, config.num_key_value_heads, config.head_dim
        builder.attention(*sizes, **biases, per_layer_sliding_window=window, sinks=sinks)
        builder.layer.get_submodule("self_attn.attn").sinks = sinks  # That role now covers them.
        routing = Routing(config.num_experts_per_tok, renormalize=True)
        experts = ExpertList(config.num_local_experts, "clamped_swiglu", routing)
        builder.experts(experts, config.intermediate_size, bias=True, router_bias=True)

    def split_linears(self, weights: NamedTensors) -> NamedTensors:
        for name, tensor in mxfp4.with_each_expert(weights, "weight", mxfp4.widened):
            if not is_stacked(name):
                yield name, tensor
            elif name.endswith("_bias"):
                yield from each_expert(name.removesuffix("_bias"), "bias", tensor)
            else:
                yield from each_expert(name, "weight", tensor.transpose(1, 2))
