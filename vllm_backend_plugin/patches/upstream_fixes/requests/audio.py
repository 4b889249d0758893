"""Makes sure that a decoded sound is the sound that was sent."""

from importlib import import_module
from typing import Any

import numpy as np

from vllm_backend_plugin.patching import Method, PatchSet

SAMPLE_PATCHES = PatchSet(
    "Where it need not resample, vLLM takes FFmpeg's samples as they are: integers, or interleaved."
)
NUMBER_PATCHES = PatchSet(
    "vLLM transcribes samples that are not numbers, or far too loud, into nonsense, and takes a "
    "chat's damaged sound for a fault of its own."
)
_DAMAGED = "The file is damaged, or holds no audio. Export it again."
# Full scale is 1, and lossy codecs overshoot it. Floats far beyond it are in another unit.
_MAX_PEAK = 8
_AUDIO = "vllm.multimodal.media.audio"


@SAMPLE_PATCHES.wraps(f"{_AUDIO}.load_audio_pyav")
def _always_convert(
    original: Method, path: Any, *, sr: float | None = 22050, **options: Any
) -> Any:
    if not options.get("mono", True):
        return original(path, sr=sr, **options)
    sr = sr or _native_sample_rate(path)
    # A fraction sends every file through the resampler, which drops it, and gives float mono.
    return original(path, sr=sr + 0.01, **options)[0], sr


def _native_sample_rate(path: Any) -> int:
    import av  # Most servers never read a sound.

    try:
        with av.open(path, "r") as container:
            rate = container.streams.audio[0].rate
    except (av.FFmpegError, IndexError) as error:
        raise ValueError(_DAMAGED) from error
    if hasattr(path, "seek"):
        path.seek(0)
    return rate


@NUMBER_PATCHES.wraps(f"{_AUDIO}.load_audio")
def _validate_audio(original: Method, path: Any, **options: Any) -> Any:
    if options.get("backend") == "pyav":  # vLLM's table of backends has the unpatched function.
        del options["backend"]
        original = import_module(_AUDIO).load_audio_pyav
    try:
        samples, rate = original(path, **options)
    except RuntimeError as error:  # libsndfile's
        raise ValueError(_DAMAGED) from error
    if not (samples.size and np.isfinite(samples).all()):
        raise ValueError("The audio has no samples, or some that are not numbers. Export it again.")
    peak = max(samples.max(), -samples.min())
    return samples / peak if peak > _MAX_PEAK else samples, rate
