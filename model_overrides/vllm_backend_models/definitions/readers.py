"""What must be changed in a config before vLLM draws conclusions from it, by `model_type`."""

from typing import Any

from vllm.transformers_utils.model_arch_config_convertor import ModelArchConfigConvertorBase

from vllm_backend_models.definitions.mxfp4 import is_mxfp4
from vllm_backend_models.families.chatglm_6b import CHATGLM_6B


class _GptOss(ModelArchConfigConvertorBase):
    def get_quantization_config(self) -> dict[str, Any] | None:
        # Widened, it is a float model, which `--quantization smoothquant` can convert.
        if is_mxfp4(self.hf_config.to_dict()):
            del self.hf_config.quantization_config
        return super().get_quantization_config()


class _ChatGlm(ModelArchConfigConvertorBase):
    def get_architectures(self) -> list[str]:
        config = self.hf_config
        if hasattr(config, "position_encoding_2d"):  # only the first ChatGLM has it
            config.architectures = list(CHATGLM_6B.architectures)
            config.one_position = not config.position_encoding_2d
            config.rms_norm_eps = config.layernorm_epsilon
            config.tie_word_embeddings = False  # its checkpoints store the head
        elif (ratio := getattr(config, "rope_ratio", 1)) != 1:
            # ChatGLM2-32k divides the positions by it, where later models multiply the base.
            second = ratio == 16 or "chatglm2-6b" in config.name_or_path.lower()
            config.chatglm2_rope_ratio = second
        return super().get_architectures()


class _Mllama(ModelArchConfigConvertorBase):
    def get_architectures(self) -> list[str]:
        self.hf_config.is_encoder_decoder = True
        # vLLM makes room in each request's block table for this many tokens of an image.
        vision = self.hf_config.vision_config
        tile = (vision.image_size // vision.patch_size) ** 2 + 1
        self.hf_config.max_source_positions = vision.max_num_tiles * tile
        self.hf_text_config.tie_word_embeddings = False  # the embedding has more rows
        return super().get_architectures()


class _RecurrentGemma(ModelArchConfigConvertorBase):
    def get_architectures(self) -> list[str]:
        if not hasattr(self.hf_config, "max_position_embeddings"):  # vLLM would assume 2,048
            self.hf_config.max_position_embeddings = 32_768
        return super().get_architectures()


READERS = {
    "gpt_oss": _GptOss,
    "chatglm": _ChatGlm,
    "mllama": _Mllama,
    "recurrent_gemma": _RecurrentGemma,
}
