"""Media that cannot fit are refused before they are preprocessed. No test here needs an engine."""

import pytest
from vllm.engine.arg_utils import EngineArgs
from vllm.exceptions import VLLMValidationError
from vllm.multimodal.processing.context import InputProcessingContext
from vllm.renderers import renderer_from_config

from support import images
from support.images import KINDS, SMOLVLM, picture
from support.speech import RATE, SOUND, WHISPER

slow = pytest.mark.slow


@pytest.fixture
def preprocessed(monkeypatch):
    """Lists the calls of transformers' processor."""
    calls, call = [], InputProcessingContext.call_hf_processor

    def noted(self, processor, data, *args, **kwargs):
        calls.append(data)
        return call(self, processor, data, *args, **kwargs)

    monkeypatch.setattr(InputProcessingContext, "call_hf_processor", noted)
    return calls


def renderer(model, **options):
    own = renderer_from_config(EngineArgs(str(model), **options).create_engine_config())
    return lambda text, **media: own.render_cmpl([{"prompt": text, "multi_modal_data": media}])[0]


def test_forty_tiny_images_for_smolvlm(preprocessed):
    with pytest.raises(VLLMValidationError, match=r"first 8 of the prompt's 40 .* is 8192"):
        renderer(SMOLVLM)("<image>" * 40, image=[picture(8, 8)] * 40)
    assert preprocessed == []


@pytest.mark.parametrize(
    "family",
    [x if x == "Qwen2-VL" else pytest.param(x, marks=slow) for x in KINDS if x != "Mllama"],
)
def test_the_count_is_exact(family, tmp_path, preprocessed):
    (save, mark), pictures = KINDS[family], [picture(84, 140), picture(300, 100), picture(8, 8)]
    save(tmp_path)
    options = {"limit_mm_per_prompt": {"video": 0}}
    if "Qwen" in family:
        options["mm_processor_kwargs"] = {"max_pixels": 100 * 100}
    spans = renderer(tmp_path, **options)(mark * 3, image=pictures)["mm_placeholders"]["image"]
    tokens = sum(each.length for each in spans)
    assert len(preprocessed) == 1
    with pytest.raises(VLLMValidationError, match=f"3 images, videos or sounds take {tokens} "):
        renderer(tmp_path, max_model_len=tokens - 1, **options)(mark * 3, image=pictures)
    assert len(preprocessed) == 1


def test_videos_are_tried_one_by_one_until_the_context_is_full(tmp_path, preprocessed):
    images.save_qwen2_vl(tmp_path)
    video, mark = [picture(112, 112)] * 8, "<|vision_start|><|video_pad|><|vision_end|>"
    with pytest.raises(VLLMValidationError, match=r"first 5 of the prompt's 20 .* 320 tokens"):
        renderer(tmp_path)(mark * 20, video=[video] * 20)
    assert [len(each["videos"]) for each in preprocessed] == [1] * 5


def test_whisper_is_given_no_sound_whose_end_it_would_drop(preprocessed):
    with pytest.raises(VLLMValidationError, match=r"lasts 31\.00 s, and the model hears only 30 s"):
        renderer(WHISPER)("<|startoftranscript|>", audio=(SOUND[:RATE].repeat(31), RATE))
    assert preprocessed == []
