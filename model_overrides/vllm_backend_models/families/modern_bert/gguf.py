"""The `modern-bert` architecture."""

from dataclasses import replace

from gguf import PoolingType

from vllm_backend_models.gguf.architecture import Architecture, has_bias, rotary_by_kind
from vllm_backend_models.gguf.encoders import classifies, encoder_config, restore_matrices, under
from vllm_backend_models.gguf.parameters import Parameters
from vllm_backend_models.gguf.rotary import rope_parameters
from vllm_backend_models.gguf.settings import FULL, SLIDING, Config, ModelSettings

_NAMES = {
    "attn_norm": "attn_norm",
    "attn_qkv": "attn.Wqkv",
    "attn_output": "attn.Wo",
    "ffn_norm": "mlp_norm",
    "ffn_up": "mlp.Wi",
    "ffn_down": "mlp.Wo",
}
_BODY = {
    "token_embd": "embeddings.tok_embeddings",
    "token_embd_norm": "embeddings.norm",
    "output_norm": "final_norm",
}
_HEAD = {"cls": "head.dense", "cls.norm": "head.norm", "cls.output": "classifier"}
_POOLING = {PoolingType.MEAN.value: "mean", PoolingType.CLS.value: "cls"}


def _config(settings: ModelSettings) -> Config:
    config = encoder_config(settings)
    full = rope_parameters(settings, config["hidden_size"] // config["num_attention_heads"])
    period = settings.size("attention.sliding_window_pattern", 3)
    layers, tensors = range(config["num_hidden_layers"]), settings.model.tensors
    return config | {
        **rotary_by_kind(settings, full, 10_000.0),
        **_head_config(settings),
        "layer_types": [SLIDING if index % period else FULL for index in layers],
        "local_attention": settings.size("attention.sliding_window"),
        "hidden_activation": settings.take("hidden_activation", str, "gelu"),
        "norm_eps": config["layer_norm_eps"],
        "norm_bias": "output_norm.bias" in tensors,
        "attention_bias": has_bias(settings, "attn_qkv"),
        "mlp_bias": has_bias(settings, "ffn_up"),
        "classifier_bias": "cls.bias" in tensors,
        **dict.fromkeys(["cls_token_id", "sep_token_id"]),
    }


def _head_config(settings: ModelSettings) -> Config:
    settings.ignore(pooling := "classifier.pooling_type", activation := "classifier.activation")
    if not classifies(settings.model):
        return {}
    if settings.take(activation, str, "gelu") != "gelu":  # vLLM has no other.
        raise settings.refusal(activation)
    if not settings.has(pooling):
        settings.assume("the classifier takes the mean of the tokens")
    if not (kind := _POOLING.get(settings.take(pooling, int, PoolingType.MEAN.value))):
        raise settings.refusal(pooling)
    return {"classifier_pooling": kind}


def _drop_the_masked_head(parameters: Parameters, _: ModelSettings) -> None:
    for name in parameters.matching(r"^head\..*"):
        del parameters[name]


_EMBEDDER = Architecture(
    {"modernbert": "ModernBertModel"},
    _NAMES,
    _config,
    _drop_the_masked_head,
    _BODY | _HEAD,
    layers="layers",
    is_encoder=True,
    variant=lambda model: _CLASSIFIER if classifies(model) else None,
)
_CLASSIFIER: Architecture = replace(
    _EMBEDDER,
    classes={"modernbert": "ModernBertForSequenceClassification"},
    restore=restore_matrices,
    outer_names=under("model", _BODY) | _HEAD,
    layers="model.layers",
)
ARCHITECTURES = {"modern-bert": _EMBEDDER}
