"""The `granitehybrid` architecture, most of whose layers have Mamba2."""

from typing import Any

from vllm_backend_errors import RefusalError
from vllm_backend_models.families.granite.gguf import (
    HAS_ROTARY,
    MAMBA_SIZES,
    SHARED_SIZE,
    granite_config,
)
from vllm_backend_models.families.granite_moe.gguf import MOE_NAMES, SAVED_AS
from vllm_backend_models.families.llama.gguf import restore_rotary_order
from vllm_backend_models.gguf.architecture import Architecture, expert_counts, has_bias, layer_count
from vllm_backend_models.gguf.parameters import Parameter, Parameters, joined_rows
from vllm_backend_models.gguf.recurrent import restore_convolutions, restore_decays
from vllm_backend_models.gguf.settings import KV_HEADS, Config, ModelSettings
from vllm_backend_models.gguf.tensor_names import mlp_names

_SHARED_PARTS = "gate_proj", "up_proj", "output_linear"
_NAMES = {
    **MOE_NAMES,
    **mlp_names("shared_mlp", "", _SHARED_PARTS),
    **mlp_names("shared_mlp", "_shexp", _SHARED_PARTS),
    "ssm_in": "mamba.in_proj",
    "ssm_conv1d": "mamba.conv1d",
    "ssm_dt.bias": "mamba.dt_bias",
    "ssm_a": "mamba.A_log",
    "ssm_d": "mamba.D",
    "ssm_norm": "mamba.norm",
    "ssm_out": "mamba.out_proj",
}


def _config(settings: ModelSettings) -> Config:
    config = granite_config(settings) | {key: settings.size(x) for key, x in MAMBA_SIZES.items()}
    inner = settings.size("ssm.inner_size")
    kv_heads = settings.by_layer(KV_HEADS, layer_count(settings))
    if inner % config["hidden_size"] or inner % config["mamba_n_heads"]:
        raise settings.refusal("ssm.inner_size")
    if not (has_rotary := settings.take(HAS_ROTARY, bool, True)):
        settings.assume("attention has no rotary")  # The converter says so of any with Mamba2.
    config |= {"num_local_experts": 0, "num_experts_per_tok": 0}
    settings.ignore("expert_used_count")
    if settings.take("expert_count", int, 0):
        config |= expert_counts(settings, "num_local_experts")
    return config | {
        "layer_types": ["attention" if count else "mamba" for count in kv_heads],
        "position_embedding_type": "rope" if has_rotary else "nope",
        "shared_intermediate_size": settings.size(SHARED_SIZE, config["intermediate_size"]),
        "mamba_expand": inner // config["hidden_size"],
        "mamba_d_head": inner // config["mamba_n_heads"],
        "mamba_conv_bias": has_bias(settings, "ssm_conv1d"),
        "mamba_proj_bias": has_bias(settings, "ssm_in"),
    }


def _restore(parameters: Parameters, settings: ModelSettings) -> None:
    restore_rotary_order(parameters, settings)
    restore_convolutions(parameters, "conv1d")
    restore_decays(parameters)
    parameters.change(r"\.mamba\.(D|norm\.weight)", Parameter.flattened)
    parameters.join("shared_mlp.gate_proj", "shared_mlp.up_proj", "shared_mlp.input_linear")


def _restore_adapter(factors: Parameters, _config: Any) -> None:
    """Joins the two halves of `input_linear`, to which the converter gives one `lora_a`."""
    if found := factors.matching(r"\.[qk]_proj\.lora_b"):
        raise RefusalError(
            f"{factors[found[0]].stored.path} changes queries or keys, whose order in a Granite 4 "
            "adapter depends on the converter's release. Serve the adapter's PEFT folder."
        )
    for name in factors.matching(r"\.shared_mlp\.gate_proj\.lora_a"):
        gate, up, whole = (
            name.removesuffix("gate_proj.lora_a") + part
            for part in ("gate_proj", "up_proj", "input_linear")
        )
        first, other = factors.pop(name), factors.pop(f"{up}.lora_a", None)
        if not (other and first.read(None).equal(other.read(None))):
            raise RefusalError(
                f"{first.stored.path} changes the two halves of {whole} apart, and they take only "
                "one LoRA. Merge the adapter into the model."
            )
        halves = (factors.pop(f"{part}.lora_b") for part in (gate, up))
        factors |= {f"{whole}.lora_a": first, f"{whole}.lora_b": joined_rows(*halves)}


ARCHITECTURES = {
    "granitehybrid": Architecture(
        {"granitemoehybrid": "GraniteMoeHybridForCausalLM"},
        _NAMES,
        _config,
        _restore,
        saved_as=SAVED_AS,
        restore_adapter=_restore_adapter,
    )
}
