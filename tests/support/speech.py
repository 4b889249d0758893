import soundfile

from vllm_backend_plugin.quantization.conversion.samples import SPEECH

WHISPER = "openai/whisper-tiny"
SOUND, RATE = soundfile.read(SPEECH / "held_out.ogg", dtype="float32")
SENTENCE, WORDS = SOUND[: int(3.7 * RATE)], "in March to discuss the old railway bridge"
