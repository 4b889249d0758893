"""Measures how far the engine's next-token distributions are from transformers' in float32."""

import argparse
import os
from pathlib import Path

from server import LOCAL_ONLY

# Before vLLM is imported. The engine runs in this process, where its logits can be read.
os.environ.update(LOCAL_ONLY, VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_LOGGING_LEVEL="WARNING")

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM
from vllm import LLM, SamplingParams

from vllm_backend_ops import ops


def engine_logprobs(llm: LLM, tokens: list[int]) -> Tensor:
    logits: list[Tensor] = []
    with ops.token_logprobs.observed(lambda rows, _: logits.append(rows.clone())):
        params = SamplingParams(max_tokens=1, prompt_logprobs=0)
        llm.generate({"prompt_token_ids": tokens}, params, use_tqdm=False)
    return torch.cat(logits).double().log_softmax(dim=-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 text that was not used to calibrate")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--float", action="store_true", help="serve without quantization")
    parser.add_argument("--windows", type=int, default=4)
    parser.add_argument("--length", type=int, default=512, help="tokens in each window")
    args = parser.parse_args()
    text = args.text.read_text(encoding="utf-8-sig")

    llm = LLM(args.model, quantization=None if args.float else "smoothquant")
    tokens = llm.get_tokenizer().encode(text)
    if len(tokens) < args.windows * args.length:
        parser.error(f"{args.text} has only {len(tokens)} tokens")
    reference = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)

    divergences, agreements = [], []
    for window in torch.tensor(tokens).split(args.length)[: args.windows]:
        with torch.no_grad():
            expected = reference(window[None]).logits[0].double().log_softmax(dim=-1)
        actual = engine_logprobs(llm, window.tolist())
        divergences.append((expected.exp() * (expected - actual)).sum(dim=-1))
        agreements.append(expected.argmax(dim=-1) == actual.argmax(dim=-1))
    print(f"Mean KL from float32: {torch.cat(divergences).mean():.5f}")
    print(f"Same top token: {torch.cat(agreements).double().mean():.1%}")


if __name__ == "__main__":
    main()
