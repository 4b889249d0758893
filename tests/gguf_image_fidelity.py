"""Compares running servers' answers about an image with transformers' on the original, in float32.

    python tests/gguf_image_fidelity.py ORIGINAL IMAGE URL...

A URL is that of `vllm serve` or of llama-server. Transformers scores each server's own greedy
answer, so one early difference does not spoil the rest.
"""

import base64
import json
import sys
from pathlib import Path
from urllib.request import Request, urlopen

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

QUESTION, NEW_TOKENS = {"type": "text", "text": "Describe this image in detail."}, 64


def ask(url, file):
    data = f"data:image/{file.suffix[1:]};base64,{base64.b64encode(file.read_bytes()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": data}}, QUESTION]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": NEW_TOKENS}
    body |= {"temperature": 0, "logprobs": True, "top_logprobs": 1, "return_token_ids": True}
    headers = {"Content-Type": "application/json"}
    with urlopen(
        Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), headers)
    ) as reply:
        answer = json.load(reply)
    (choice,) = answer["choices"]
    steps = choice["logprobs"]["content"]
    tokens = choice.get("token_ids") or [step["id"] for step in steps]
    logprobs = [step["logprob"] for step in steps]
    return answer["usage"]["prompt_tokens"], torch.tensor(tokens), torch.tensor(logprobs)


@torch.no_grad()
def main(original, file, urls):
    processor = AutoProcessor.from_pretrained(original)
    model = AutoModelForImageTextToText.from_pretrained(original, dtype=torch.float32)
    content = [{"type": "image", "image": Image.open(file).convert("RGB")}, QUESTION]
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True, **options
    )
    prompt, length = model(**inputs, logits_to_keep=1), inputs["input_ids"].shape[1]
    for url in urls:
        own_length, tokens, logprobs = ask(url, file)
        rest = model(tokens[None, :-1], past_key_values=prompt.past_key_values)
        prompt.past_key_values.crop(1 - len(tokens))
        exact = torch.cat([prompt.logits[0], rest.logits[0]]).log_softmax(dim=-1)
        errors = (exact[range(len(tokens)), tokens] - logprobs).abs()
        print(
            f"{url}: a prompt of {own_length} tokens, against {length}. Transformers would choose "
            f"{(exact.argmax(dim=-1) == tokens).sum()} of its {len(tokens)} tokens. Their "
            f"log-probabilities differ by {errors.mean():.4f}, and at most {errors.max():.4f}.\n"
            f"    {processor.decode(tokens)!r}"
        )


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])
