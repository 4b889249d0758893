"""vLLM's recurrent layers and its latent attention, each of which runs one of our mixers."""

from functools import cached_property
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.model_executor.layers.mamba.short_conv import ShortConv as ShortConvLayer
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper

from vllm_backend_errors import RefusalError
from vllm_backend_models.batch import Batch
from vllm_backend_models.mixers.convolution import ShortConv
from vllm_backend_models.mixers.delta_net import DeltaNet
from vllm_backend_models.mixers.latent import LatentAttention, expansions
from vllm_backend_models.mixers.mamba2 import Mamba2
from vllm_backend_models.mixers.state import OnOurState
from vllm_backend_models.roles import Binder

# Layers that share a rotary module share its table too.
_TABLES: Any = WeakKeyDictionary()


class MixerLayer(nn.Module):
    """The base of vLLM's layers whose forward runs the mixer that `spec` describes."""

    spec: ClassVar[Any]
    kept_in_float: ClassVar[tuple[str, ...]] = ()
    """Names the linears that a conversion leaves in float."""
    without_lora: ClassVar[tuple[str, ...]] = ("conv1d",)
    """Names the linears that get no LoRA, because the mixer reads their weights directly."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.num_spec = 0  # By this, vLLM would lengthen the convolution's state for drafts.
        self._max_positions = get_current_vllm_config().model_config.max_model_len

    @cached_property
    def _mixer(self) -> Any:
        binder = Binder(self, self._max_positions, 0, 0, with_lora=True, _shared=_TABLES)
        return self.spec.bind(binder, self)

    def _mix(self, hidden_states: Tensor, positions: Any = None, **options: Any) -> Tensor:
        mixed = self._mixer(_batch(positions), hidden_states.float(), None, None, **options)
        return mixed.to(hidden_states.dtype)


def _batch(positions: Any = None) -> Batch:
    return Batch(None, positions, None, None, get_forward_context().attn_metadata)


class OurDeltaNet(OnOurState, MixerLayer, QwenGatedDeltaNetAttention):
    spec, kept_in_float = DeltaNet(""), ("in_proj_ba",)

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self._mix(hidden_states)


class OurShortConv(OnOurState, MixerLayer, ShortConvLayer):
    spec, without_lora = ShortConv(""), ("conv",)

    def forward(self, hidden_states: Tensor, output: Tensor) -> None:
        output.copy_(self._mix(hidden_states))


class OurMamba2(OnOurState, MixerLayer, MambaMixer2):
    spec = Mamba2("")
    norm: Any
    tp_size: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # vLLM copies the one group to each rank in a loader that knows only float weights.
        if self.norm.n_groups % self.tp_size and not hasattr(self.in_proj, "weight"):
            raise RefusalError(
                f"{self.prefix} is quantized and has one group, which {self.tp_size} ranks cannot "
                "share. Use --pipeline-parallel-size in place of --tensor-parallel-size."
            )

    def forward(self, hidden_states: Tensor, mup_vector: Tensor | None = None) -> Tensor:
        projected = self._mixer.input(hidden_states.float())
        scaled = projected if mup_vector is None else projected * mup_vector.float()
        return self._mixer.after_input(_batch(), scaled, None).to(hidden_states.dtype)


class OurLatentAttention(MixerLayer, MultiHeadLatentAttentionWrapper):
    """MLA on our mixer. It skips vLLM's `__init__`, whose kernels and caches are for GPUs."""

    spec = LatentAttention("")
    kept_in_float = without_lora = ("kv_b_proj",)

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        scale: float,
        qk_nope_head_dim: int,
        qk_rope_head_dim: int,
        v_head_dim: int,
        q_lora_rank: int | None,
        kv_lora_rank: int,
        mla_modules: Any,
        cache_config: Any = None,
        quant_config: Any = None,
        prefix: str = "",
        **_: Any,
    ) -> None:
        nn.Module.__init__(self)
        if mla_modules.is_sparse or mla_modules.g_proj is not None:
            raise RefusalError(
                "vllm-backend-plugin does not support sparse or gated latent attention. "
                "Serve a model from docs/models.md."
            )
        for name in type(mla_modules).__slots__:
            setattr(self, name, getattr(mla_modules, name))
        self._max_positions = get_current_vllm_config().model_config.max_model_len
        self._sizes = num_heads, qk_nope_head_dim
        self.cache = Attention(
            num_heads,
            kv_lora_rank + qk_rope_head_dim,
            scale,
            num_kv_heads=1,
            cache_config=cache_config,
            prefix=f"{prefix}.attn",
            head_size_v=0,
        )

    @cached_property
    def expansions(self) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            return expansions(self.get_submodule("kv_b_proj"), *self._sizes)

    def forward(
        self,
        positions: Tensor,
        hidden_states: Tensor,
        llama_4_scaling: Tensor | None = None,
        skip_o_proj: bool = False,
    ) -> Tensor:
        if skip_o_proj:
            raise RefusalError("vllm-backend-plugin's latent attention always applies its o_proj.")
        return self._mix(hidden_states, positions, query_scales=llama_4_scaling)
