"""Small random checkpoints that see images, and transformers' processors for them."""

import torch
import transformers
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer

from support.checkpoints import TINY, VOCABULARY, random_values, save_tokenizer


def picture(width, height):
    generator = torch.Generator().manual_seed(width)
    pixels = torch.randint(256, (height, width, 3), dtype=torch.uint8, generator=generator)
    return Image.fromarray(pixels.numpy())


def _tokenizer(folder, *marks):
    save_tokenizer(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"additional_special_tokens": list(marks)})
    return tokenizer, tokenizer.convert_tokens_to_ids(list(marks))


def _save(folder, config, processor):
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    for name, parameter in model.named_parameters():
        shape = parameter.flatten(1).shape if parameter.ndim > 2 else parameter.shape
        parameter.data = random_values(name, shape).view_as(parameter) + name.endswith("gate")
        parameter.data = parameter.data.bfloat16().float()
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


def save_qwen2_vl(folder):
    marks = "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"
    tokenizer, ids = _tokenizer(folder, *marks)
    rope = {"rope_type": "default", "rope_theta": 1000.0, "mrope_section": [4, 6, 6]}
    config = AutoConfig.for_model(
        "qwen2_vl",
        text_config=TINY | {"vocab_size": VOCABULARY + 4, "rope_parameters": rope},
        vision_config={"depth": 2, "embed_dim": 64, "hidden_size": 128, "num_heads": 2},
        **dict(
            zip(
                (
                    "vision_start_token_id",
                    "vision_end_token_id",
                    "image_token_id",
                    "video_token_id",
                ),
                ids,
                strict=True,
            )
        ),
    )
    sizes = {"size": {"shortest_edge": 56 * 56, "longest_edge": 168 * 168}}
    images = transformers.Qwen2VLImageProcessor(**sizes)
    videos = transformers.Qwen2VLVideoProcessor(**sizes)
    return _save(folder, config, transformers.Qwen2VLProcessor(images, tokenizer, videos))


def save_mllama(folder):
    tokenizer, (image,) = _tokenizer(folder, "<|image|>")
    vision = {
        "hidden_size": 32,
        "intermediate_size": 48,
        "attention_heads": 2,
        "num_hidden_layers": 3,
        "num_global_layers": 1,
        "intermediate_layers_indices": [0, 2],
        "vision_output_dim": 96,
        "image_size": 42,
    }
    text = TINY | {"num_hidden_layers": 5, "cross_attention_layers": [1, 3]}
    config = AutoConfig.for_model(
        "mllama", text_config=text, vision_config=vision, image_token_index=image
    )
    images = transformers.MllamaImageProcessor(size={"height": 42, "width": 42})
    return _save(folder, config, transformers.MllamaProcessor(images, tokenizer))
