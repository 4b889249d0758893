"""Requests with all kinds of options, whose answers speculation must not change."""

from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from support.engines import random_prompts

FEW = list(range(70, 76))
"""With so few tokens to choose from, a random model repeats itself."""
CHANGES = [
    {"temperature": 0},
    {"temperature": 0, "allowed_token_ids": FEW, "logprobs": 3},
    {"seed": 1, "temperature": 0.3, "top_k": 5, "top_p": 0.9},
    {"seed": 2, "min_p": 0.3, "logprobs": 0, "prompt_logprobs": 1},
    {"seed": 3, "temperature": 0.5, "logit_bias": dict.fromkeys(FEW, 20), "n": 3},
    {"temperature": 0, "presence_penalty": 0.2, "frequency_penalty": 0.05, "logprobs": 1},
    {"temperature": 0, "repetition_penalty": 1.1, "allowed_token_ids": FEW, "bad_words": ["ee"]},
    {"seed": 4, "allowed_token_ids": FEW[:2], "stop": ["dede"], "logprobs": 0},
    {"seed": 5, "allowed_token_ids": FEW[:2], "stop_token_ids": FEW[:1], "min_tokens": 19},
    {"temperature": 0, "structured_outputs": StructuredOutputsParams(regex="(abc){4}[de]{9}")},
    {"temperature": 0, "max_tokens": 3},
    {"temperature": 0, "max_tokens": None},  # It runs to the end of the context.
    # After its fourth token, no other is allowed.
    {"temperature": 0, "allowed_token_ids": FEW[:1], "bad_words": ["ddddd"]},
]
PROMPTS = [*random_prompts((1, 7, 33, 70)), FEW[:1] * 9]


def answers(llm, adapter=None, together=True):
    requests = [
        (PROMPTS[index % len(PROMPTS)], SamplingParams(**{"max_tokens": 40} | changes))
        for index, changes in enumerate(CHANGES * 2)
    ]
    lora = [adapter if index % 4 == 1 else None for index in range(len(requests))]
    batches = [slice(None)] if together else [slice(i, i + 1) for i in range(len(requests))]
    results = [
        result
        for batch in batches
        for result in llm.generate(
            [{"prompt_token_ids": prompt} for prompt, _ in requests[batch]],
            [params for _, params in requests[batch]],
            lora_request=lora[batch],
            use_tqdm=False,
        )
    ]
    fields = "token_ids", "text", "logprobs", "finish_reason", "stop_reason"
    return [
        [
            result.prompt_logprobs,
            *(getattr(each, name) for each in result.outputs for name in fields),
        ]
        for result in results
    ]


def metric(llm, name):
    return sum(each.value for each in llm.get_metrics() if each.name == f"vllm:{name}")


def drafted_and_accepted(llm):
    return [metric(llm, f"spec_decode_num_{kind}_tokens") for kind in ("draft", "accepted")]
