import io

import av
import soundfile

from vllm_backend_plugin.conversion.samples import SPEECH

WHISPER = "openai/whisper-tiny"
SOUND, RATE = soundfile.read(SPEECH / "held_out.ogg", dtype="float32")
SENTENCE, WORDS = SOUND[: int(3.7 * RATE)], "in March to discuss the old railway bridge"


def of_floats(samples):
    file = io.BytesIO()
    soundfile.write(file, samples, RATE, "FLOAT", format="WAV")
    return file.getvalue()


def saved(sound=SENTENCE, container="wav", codec="pcm_s16le", rate=RATE, layout="mono"):
    file = io.BytesIO()
    with av.open(file, "w", container) as output:
        stream = output.add_stream(codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(sound[None], "flt", "mono")
        frame.sample_rate, frame.pts = RATE, 0
        output.mux(stream.encode(frame) + stream.encode())
    return file.getvalue()
