"""Routers stay in float, since a small error changes which experts run."""

from vllm.config import ModelConfig

from vllm_backend_errors import RefusalError
from vllm_backend_models.families import find_family
from vllm_backend_models.layers.routers import has_float32_routers
from vllm_backend_models.spec import Experts
from vllm_backend_plugin.weights.sources.files import Headers


def require_float_routers(model: ModelConfig, headers: Headers) -> None:
    family, config = find_family(model.hf_config), model.hf_text_config
    if not (family and (family.definition or has_float32_routers(config))):
        return
    blocks = (family.layer(config, index).feed_forward for index in range(config.num_hidden_layers))
    routers = tuple({f".{each.router}" for each in blocks if isinstance(each, Experts)})
    for module, _, part in (name.rpartition(".") for name in headers):
        if module.endswith(routers) and part not in ("weight", "bias"):
            raise RefusalError(
                f"the router {module} is quantized, and vllm-backend-plugin runs routers in float. "
                "Serve a checkpoint that leaves them so."
            )
