"""The multi-token prediction (MTP) head that a checkpoint holds after its last layer."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.linear import ColumnParallelLinear
from vllm.model_executor.models.utils import AutoWeightsLoader, WeightsMapper

from vllm_backend_models.batch import Batch
from vllm_backend_models.blocks.linear import column_linear
from vllm_backend_models.blocks.norm import norm
from vllm_backend_models.building.layer import place
from vllm_backend_models.decoder import Embedding
from vllm_backend_models.heads.fused import FusedHead, head_decoder, side_by_side
from vllm_backend_models.roles import Binder
from vllm_backend_models.spec import Mtp

# From each linear that vLLM fuses to its stored parts, and the shard of each.
_FUSED: dict[str, dict[str, str | int]] = {
    "qkv_proj": {"q_proj": "q", "k_proj": "k", "v_proj": "v"},
    "gate_up_proj": {"gate_proj": 0, "up_proj": 1},
    "fused_qkv_a_proj": {"q_a_proj": 0, "kv_a_proj_with_mqa": 1},
}


class MtpModules(nn.Module):
    """The head's modules, under the checkpoint's names. It shares the model's two tables."""

    def __init__(self, spec: Mtp, layer_class: type, config: VllmConfig) -> None:
        """`layer_class` is that of the model's own layers."""
        super().__init__()
        self.spec, self.config = spec, config.model_config.hf_text_config
        self.paths = paths = spec.paths.after(self.config.num_hidden_layers)
        layer, width = spec.build_layer(layer_class, config, paths.layer), self.config.hidden_size
        place(self, paths.layer, layer)
        for path in (paths.embedding_norm, paths.state_norm, paths.final_norm):
            place(self, path, type(layer.input_layernorm)(width, self.config.rms_norm_eps))
        options = {"quant_config": config.quant_config, "prefix": paths.projection}
        projection = ColumnParallelLinear(2 * width, width, False, gather_output=True, **options)
        place(self, paths.projection, projection)
        mapper = WeightsMapper(orig_to_new_stacked=dict(self._fused_names()))
        self._loader = AutoWeightsLoader(self), mapper

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        loader, mapper = self._loader
        return loader.load_weights(weights, mapper=mapper)

    def _fused_names(self) -> Iterator[tuple[str, tuple[str, str | int]]]:
        for path, _ in self.named_modules():
            parent, _, name = path.rpartition(".")
            for part, shard in _FUSED.get(name, {}).items():
                yield f"{parent}.{part}.", (f"{path}.", shard)


def bind_mtp(binder: Binder, embedding: Embedding) -> FusedHead:
    """Binds the `MtpModules` that are the binder's decoder."""
    modules: Any = binder.decoder
    paths, config = modules.paths, modules.config
    embedding_norm, state_norm, final_norm = (
        norm(binder.claim(modules, path))
        for path in (paths.embedding_norm, paths.state_norm, paths.final_norm)
    )
    projection = column_linear(binder.claim(modules, paths.projection))
    layer = modules.spec.layer(config).bind(binder, modules.get_submodule(paths.layer))
    binder.require_all_claimed()

    def project(batch: Batch, embedded: Tensor) -> Tensor:
        return projection(side_by_side(embedding_norm(embedded), state_norm(batch.layer_inputs[0])))

    def write_cache(batch: Batch) -> None:
        layer.write_cache(batch, project(batch, embedding(batch.token_ids)))  # type: ignore[arg-type]

    decoder = head_decoder(binder, config, embedding, [project, layer], final_norm)
    return FusedHead(decoder, write_cache)
