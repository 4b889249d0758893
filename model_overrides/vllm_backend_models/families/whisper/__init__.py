from typing import Any

from vllm_backend_models.blocks.summed_embeddings import SummedEmbeddings
from vllm_backend_models.families.whisper.attention import SelfThenCrossAttention
from vllm_backend_models.families.whisper.stem import bind_stem
from vllm_backend_models.mixers.tower_attention import TowerAttention
from vllm_backend_models.spec import Family, Layer, MixerSpec, Mlp, Prompts, Tower


def _layer(config: Any, mixer: MixerSpec) -> Layer:
    mlp = Mlp(config.activation_function, up="fc1", down="fc2", gated=False)
    return Layer(mixer, mlp, "self_attn_layer_norm", "final_layer_norm")


FAMILY = Family(
    "Whisper",
    architectures=("WhisperForConditionalGeneration",),
    layer=lambda config, _: _layer(config, SelfThenCrossAttention()),
    layer_count="decoder_layers",
    decoder="model.decoder",
    summed_embeddings=SummedEmbeddings("", "embed_tokens", None, "embed_positions", norm=None),
    final_norm="layer_norm",
    encoders=("model.encoder",),
    prompts=Prompts(longest_sound=lambda processor: processor.feature_extractor.chunk_length),
    sampling_rules=f"{__name__}.rules:TranscriptRules",
    tower=Tower(
        "model.encoder",
        lambda config: _layer(config, TowerAttention()),
        "audio",
        stem=bind_stem,
        final_norm="layer_norm",
    ),
)
