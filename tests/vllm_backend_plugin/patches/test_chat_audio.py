"""A chat's sound, which vLLM reads at its own rate and with the backend that is named."""

import numpy as np
import pytest
from vllm.multimodal.media.audio import AudioMediaIO
from vllm.plugins import load_general_plugins

from support.speech import RATE, SENTENCE, of_floats, saved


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


def test_floats_on_the_scale_of_integers_are_brought_to_full_scale(read):
    samples, _ = read(of_floats(SENTENCE * 2**15))
    assert np.abs(samples - SENTENCE / np.abs(SENTENCE).max()).max() < 1e-4


@pytest.mark.parametrize("file", [b"no sound" * 100, saved()[:38]], ids=["text", "cut short"])
def test_a_damaged_file_is_refused(read, file):
    with pytest.raises(ValueError, match="audio"):
        read(file)
