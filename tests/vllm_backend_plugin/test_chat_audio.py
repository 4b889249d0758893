"""A chat's sound, which vLLM reads at its own rate and with the backend that is named."""

import numpy as np
import pytest
from vllm.multimodal.media.audio import AudioMediaIO
from vllm.plugins import load_general_plugins

from support.speech import RATE, SENTENCE, saved


@pytest.fixture(params=["auto", "pyav"])
def read(request):
    load_general_plugins()
    return AudioMediaIO(audio_backend=request.param).load_bytes


def test_interleaved_integers_become_the_same_sound(read):
    samples, rate = read(saved(SENTENCE, "matroska", layout="stereo"))
    assert (rate, samples.shape) == (RATE, SENTENCE.shape)
    assert np.abs(samples - SENTENCE).max() < 1e-4


def test_two_channels_do_not_count_twice_towards_the_longest_duration(read):
    samples, _ = read(saved(np.zeros(310 * RATE, "float32"), "matroska", layout="stereo"))
    assert len(samples) == 310 * RATE


def test_a_damaged_file_is_refused(read):
    with pytest.raises(ValueError, match="audio"):
        read(b"no sound" * 100)
