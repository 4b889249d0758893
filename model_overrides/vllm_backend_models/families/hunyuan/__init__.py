"""Hunyuan, dense or with experts, with one KV cache for each sharing group on each stage."""

import re
from functools import partial
from typing import Any, ClassVar

from torch import Tensor
from vllm.model_executor.models.utils import WeightsMapper

from vllm_backend_errors import RefusalError
from vllm_backend_models.blocks.experts import ExpertList
from vllm_backend_models.blocks.routing import Routing
from vllm_backend_models.building.configs import PlainConfig
from vllm_backend_models.building.layer import LayerBuilder
from vllm_backend_models.building.model import DefinedModel
from vllm_backend_models.building.packed import unpacked
from vllm_backend_models.building.spec_model import NamedTensors
from vllm_backend_models.mixers.shared_kv import SharedAttention
from vllm_backend_models.sharing_groups import share_factor
from vllm_backend_models.spec import Experts, Family, Layer, Mlp


class HunyuanConfig(PlainConfig):
    model_type = "hunyuan"
    defaults: ClassVar = {
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 2048,
        "tie_word_embeddings": False,
    }


def _is_v1(config: Any) -> bool:
    """Tells a V1 architecture, which follows transformers, from Tencent's original."""
    return "HunYuanForCausalLM" not in config.architectures


def _of_layer(config: Any, key: str, layer: int, default: int = 1) -> int:
    """Reads one of the experts' sizes, which a config gives once or as a list by layer."""
    value = getattr(config, key, None)
    return default if value is None else value[layer] if isinstance(value, list) else value


def _layer(config: Any, index: int) -> Layer:
    v1, mlp = _is_v1(config), Mlp(config.hidden_act)
    norms = ("query_layernorm", "key_layernorm") if getattr(config, "use_qk_norm", v1) else None
    qkv = "q_proj" if index % share_factor(config) else "qkv_proj"
    attention = SharedAttention(qkv=qkv, head_norms=norms, norm_after_rotary=True)
    count = _of_layer(config, "num_experts", index)
    if count <= 1 or index < getattr(config, "moe_layer_num_skipped", 0):
        return Layer(attention, mlp)
    has_shared = getattr(config, "use_mixed_mlp_moe", v1)
    shared = Mlp(config.hidden_act, "mlp.shared_mlp") if has_shared else None
    return Layer(attention, Experts(router="mlp.gate.wg", shared=shared))


FAMILY = Family(
    "Hunyuan",
    architectures=("HunYuanForCausalLM", "HunYuanDenseV1ForCausalLM", "HunYuanMoEV1ForCausalLM"),
    layer=_layer,
    definition=f"{__name__}:HunyuanForCausalLM",
    config_class=HunyuanConfig,
)


class HunyuanForCausalLM(DefinedModel):
    family = FAMILY
    hf_to_vllm_mapper = WeightsMapper(orig_to_new_substr={"gate_and_up_proj": "gate_up_proj"})
    _loaded = False

    def build_layer(self, builder: LayerBuilder, index: int) -> None:
        self._build_attention(builder, index)
        config, spec = self.config, builder.spec.feed_forward
        inner, bias = config.intermediate_size, getattr(config, "mlp_bias", False)
        if not isinstance(spec, Experts):
            builder.feed_forward(inner, bias)
            return
        size = partial(_of_layer, config, layer=index)
        if spec.shared:
            builder.mlp(spec.shared, inner * size("num_shared_expert"), bias)
        routing = Routing(size("moe_topk"), renormalize=size("moe_topk") > 1 or _is_v1(config))
        experts = ExpertList(size("num_experts"), config.hidden_act, routing)
        inner = size("moe_intermediate_size", default=inner)
        builder.experts(experts, inner, bias, router_bias=False)

    def _build_attention(self, builder: LayerBuilder, index: int) -> None:
        config, factor = self.config, share_factor(self.config)
        heads, bias = config.num_attention_heads, getattr(config, "attention_bias", False)
        size = getattr(config, "attention_head_dim", config.hidden_size // heads)
        # A group that an earlier stage began gets a cache of its own here.
        writer = max(index - index % factor, self.here.start)
        cache = f"{builder.prefix.rpartition('.')[0]}.{writer}.self_attn.attn"
        builder.attention(
            heads,
            self._kv_heads,
            getattr(config, "head_dim", None) or size,
            bias=bias,
            output_bias=bias,
            projects_kv=index % factor == 0,
            kv_sharing_target_layer_name=None if writer == index else cache,
        )

    @property
    def _kv_heads(self) -> int:
        return getattr(self.config, "num_key_value_heads", None) or self.config.num_attention_heads

    def split_linears(self, weights: NamedTensors) -> NamedTensors:
        """Splits the fused QKV and gate-up projections that Tencent's checkpoints may have."""
        for name, tensor in weights:
            if ".qkv_proj." in name:
                parts = self.packed_modules_mapping["qkv_proj"]
                yield from unpacked(name, tensor, "qkv_proj", parts, self._split_qkv)
            elif ".gate_and_up_proj." in name:  # despite that name, up comes first
                parts = ["up_proj", "gate_proj"]
                yield from unpacked(name, tensor, "gate_and_up_proj", parts, _halves)
            else:
                yield name, tensor

    def _split_qkv(self, outputs: Tensor) -> list[Tensor]:
        """Splits outputs that are stored by KV head: its query heads, its key, then its value."""
        group = self.config.num_attention_heads // self._kv_heads
        by_head = outputs.unflatten(0, (self._kv_heads, group + 2, -1))
        return [part.flatten(0, 2) for part in by_head.split_with_sizes([group, 1, 1], dim=1)]

    def load_weights(self, weights: NamedTensors) -> set[str]:
        # After the first load, vLLM may load single tensors again.
        checked = _checked_projections(
            self.split_linears(weights), self.config, whole=not self._loaded
        )
        self._loaded = True
        return super().load_weights(checked)


def _checked_projections(weights: NamedTensors, config: Any, whole: bool) -> NamedTensors:
    """Passes the tensors on, and refuses K and V projections that contradict `use_cla`."""
    factor = share_factor(config)
    setting = f"cla_share_factor {factor}" if factor > 1 else "no cross-layer attention"
    remedy = "Correct use_cla and cla_share_factor in config.json."
    seen = set()
    for name, tensor in weights:
        if found := re.search(r"layers\.(\d+)\.self_attn\.([qkv])_proj\.", name):
            layer, part = int(found[1]), found[2]
            if part != "q" and layer % factor:
                raise RefusalError(
                    f"With {setting}, layer {layer} uses the keys and values of layer "
                    f"{layer - layer % factor}, but the checkpoint has {name}. {remedy}"
                )
            seen.add((layer, part))
        yield name, tensor
    # A start that maps its packed weights from the cache sees none of the three.
    writers = (layer for layer, _ in seen if layer % factor == 0)
    if whole and (unseen := {(layer, part) for layer in writers for part in "kv"} - seen):
        layer, part = min(unseen)
        raise RefusalError(
            f"With {setting}, layer {layer} makes its own keys and values, but the checkpoint has "
            f"no {part}_proj for it. {remedy}"
        )


def _halves(outputs: Tensor) -> tuple[Tensor, ...]:
    return outputs.unflatten(0, (2, -1)).unbind()
