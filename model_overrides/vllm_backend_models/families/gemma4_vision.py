from dataclasses import replace

from vllm_backend_models.families import gemma4
from vllm_backend_models.families.gemma4.tower import TOWER
from vllm_backend_models.spec import Prompts

FAMILY = replace(
    gemma4.FAMILY,
    name="Gemma4 with images",
    architectures=("Gemma4ForConditionalGeneration",),
    encoders=("vision_tower", "embed_vision", "audio_tower", "embed_audio"),
    tower=TOWER,
    prompts=Prompts(longest_sound=lambda p: p.audio_seq_length * p.audio_ms_per_token / 1000),
    decoder="language_model.model",
)
