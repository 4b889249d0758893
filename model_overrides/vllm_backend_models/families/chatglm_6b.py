from collections.abc import Sequence
from typing import Any

from vllm_backend_models.family import Family


def _ending(config: Any) -> list[int]:
    return [config.gmask_token_id, config.bos_token_id]


def _check_prompt(config: Any, tokens: Sequence[int], images: int) -> None:
    marks = _ending(config)
    if list(tokens[-2:]) != marks or {*marks, config.mask_token_id} & set(tokens[:-2]):
        raise ValueError(
            "A ChatGLM-6B prompt must end in [gMASK] and <sop>, which its tokenizer adds, and hold "
            "no other mask: filling in a [MASK] is not supported."
        )


CHATGLM_6B = Family(
    "ChatGLM-6B",
    architectures=("ChatGLM6BForCausalLM",),  # its config has ChatGLM2's name, until we read it
    definition="chatglm_6b:ChatGlm6bForCausalLM",
    whole_prompts=True,
    prompt_ending=_ending,
    check_prompt=_check_prompt,
    decoder="transformer",
    embedding="word_embeddings",
    final_norm="final_layernorm",
    qkv="attention.qkv_proj",
    attention="attention.attn",
    output="attention.dense",
    up="dense_h_to_4h",
    down="dense_4h_to_h",
    gated=lambda _: False,
    activation=lambda _: "gelu_new",
    residual_after_norm=lambda _: True,
    residual_scale=lambda config: (2 * config.num_hidden_layers) ** 0.5,
    refused_options=("pre_seq_len", "quantization_bit", "one_position"),
)
