"""vLLM's routed experts. Each is a pair of ordinary linears, so every weight format fits it."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, RowParallelLinear
from vllm.model_executor.utils import set_weight_attrs

from vllm_backend_errors import RefusalError
from vllm_backend_models.blocks.experts import experts_op, in_turn
from vllm_backend_models.blocks.linear import column_linear, row_linear
from vllm_backend_models.blocks.mlp import FusedMlp
from vllm_backend_models.layers.activations import expert_activation
from vllm_backend_ops.registry import active_device

# From vLLM's names of an expert's projections to our linear, and its shard.
_SHARDS = {"w1": ("w13", (0,)), "w3": ("w13", (1,)), "w2": ("w2", ())}


class LinearExperts(UnquantizedFusedMoEMethod):
    """The MoE method for all of vLLM's experts, since our quantization configs claim none.

    Models load experts into stacks with names such as `w13_weight`. Those are empty here, and their
    loaders hand each expert's tensor on to its own linear.
    """

    def __init__(self, moe: Any) -> None:
        nn.Module.__init__(self)  # vLLM's own would choose among kernels for GPUs.
        FusedMoEMethodBase.__init__(self, moe)
        self._activation = expert_activation(moe)
        self._given: set[tuple[str, str]] = set()

    def maybe_roundup_sizes(self, hidden_size: int, *sizes: Any, **_: Any) -> tuple[int, int]:
        return hidden_size, self.moe.intermediate_size_per_partition

    def create_weights(self, layer: Any, num_experts: int, hidden_size: int, **_: Any) -> None:
        names = layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name
        self._prefix = layer.layer_name
        self._stored = {k: v for k, v in zip(("w1", "w3", "w2"), names, strict=True) if v}
        *parts, down = self._stored.values()
        up, inner, config = "_and_".join(parts), self.moe.intermediate_size, layer.quant_config
        if config:
            config.packed_modules_mapping = config.packed_modules_mapping | {up: parts}
        options = {"bias": self.moe.has_bias, "quant_config": config}
        options["disable_tp"] = self.moe.tp_size == 1

        def expert(prefix: str) -> nn.ModuleDict:
            outputs = [inner] * len(parts)
            w13 = MergedColumnParallelLinear(hidden_size, outputs, prefix=prefix + up, **options)
            w2 = RowParallelLinear(inner, hidden_size, prefix=prefix + down, **options)
            return nn.ModuleDict({"w13": w13, "w2": w2})

        self.each: Any = nn.ModuleList(expert(f"{self._prefix}.{i}.") for i in range(num_experts))
        paths = (name.partition(".")[2] for name, _ in self.each.named_parameters())
        for path in dict.fromkeys(paths):
            stack = nn.Parameter(torch.empty(0), requires_grad=False)
            load = partial(self._load, path.partition(".")[2])
            set_weight_attrs(stack, {"weight_loader": load})
            layer.register_parameter(path.replace(".", "_"), stack)

    def _load(
        self,
        tensor: str,
        param: Tensor,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> bool:
        role, shard = _SHARDS[shard_id]
        stored = loaded_weight if loaded_weight.ndim == 3 else [loaded_weight]
        for index, own in enumerate(stored, start=expert_id):
            parameter: Any = self.get_parameter(path := f"each.{index}.{role}.{tensor}")
            parameter.weight_loader(parameter, own, *shard)
            self._given.add((path, shard_id))
        return True

    def _parts(self) -> Iterator[tuple[str, str, str]]:
        """Yields each parameter's path, and the shard and the name of each tensor that fills it."""
        for path, _ in self.named_parameters():
            _, index, role, tensor = path.split(".")
            for shard, name in self._stored.items():
                if _SHARDS[shard][0] == role:
                    yield path, shard, f"{self._prefix}.{index}.{name}.{tensor}"

    def missing(self) -> dict[str, str]:
        """Maps each parameter that was not loaded whole to the stored tensor that it lacks."""
        return {
            path: name for path, shard, name in self._parts() if (path, shard) not in self._given
        }

    def stored_tensors(self) -> Iterator[tuple[str, str, Tensor]]:
        """Yields a float layer's projections apart: each one's parameter, name and values."""
        for path, shard, name in self._parts():
            values, place = self.get_parameter(path).data, _SHARDS[shard][1]
            yield path, name, values.chunk(len(self._stored) - 1)[place[0]] if place else values

    def process_weights_after_loading(self, layer: Any) -> None:
        if get_current_vllm_config().load_config.load_format == "dummy":
            return
        # Our loader checks quantized tensors, which a later start need not read.
        for name in self.missing().values():
            if name.endswith(".weight"):
                raise RefusalError(
                    f"The checkpoint has no tensor for {name}. Copy the model again."
                )

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    @cached_property
    def mix(self) -> Callable[..., Tensor]:
        """The function of x, expert ids, weights and a residual. It does not sum over ranks."""
        linears = [(column_linear(e["w13"]), row_linear(e["w2"], summed=False)) for e in self.each]
        if isinstance(activation := self._activation, str):
            with (
                active_device(),
                torch.inference_mode(False),
            ):  # Stacking replaces the parameters' data.
                return experts_op([FusedMlp(*pair, activation, True, 1 << 30) for pair in linears])
        return partial(
            in_turn,
            [lambda x, _, up=up, down=down: down(activation(up(x))) for up, down in linears],
        )

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any
    ) -> Tensor:
        rows, weights = x.float(), topk_weights.float()
        if layer.apply_router_weight_on_input:
            rows = (rows[:, None] * weights[..., None]).flatten(0, 1)
            each = self.mix(rows, topk_ids.int().view(-1, 1), rows.new_ones(len(rows), 1), None)
            return each.view(*weights.shape, -1).sum(dim=1).to(x.dtype)
        return self.mix(rows, topk_ids.int(), weights, None).to(x.dtype)


def experts_in(model: nn.Module) -> dict[str, LinearExperts]:
    return {name: each for name, each in model.named_modules() if isinstance(each, LinearExperts)}
