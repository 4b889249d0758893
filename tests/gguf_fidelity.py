"""Checks real GGUF files of a Llama against the `gguf` package and the original model.

    python tests/gguf_fidelity.py ORIGINAL TEXT FILE...

For each file it counts the tensors and the token ids that differ, and measures the KL from a
float32 transformers model with the dequantized weights. It fails above a mean of 0.004.
"""

import os
import sys
from pathlib import Path

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that the engine's logits can be observed
os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")

import torch
from transformers import AutoConfig, AutoTokenizer

from support.gguf_models import TEXTS, dequantized_llama, stored_weights
from vllm_backend_plugin.conversion.evaluation.scoring import Reference, local_engine, logits_of

WINDOW, WINDOWS, MOST_KL = 512, 4, 0.004


def check(file, original, text):
    oracle = dequantized_llama(file, AutoConfig.from_pretrained(original))
    expected, same = dict(oracle.named_parameters()), 0
    for name, weights in stored_weights(file):
        same += torch.equal(weights.float().view(torch.int32), expected[name].view(torch.int32))
    tokenizer = AutoTokenizer.from_pretrained(original)
    windows = torch.tensor(tokenizer.encode(text)).split(WINDOW)[:WINDOWS]
    with torch.no_grad():
        logits = (oracle(window[None]).logits[0] for window in windows)
        reference = Reference([window.tolist() for window in windows], logits)
    with reference, local_engine(WINDOW, model=str(file)) as llm:
        texts = [text, *TEXTS]
        same_ids = llm.get_tokenizer()(texts).input_ids == tokenizer(texts).input_ids
        result = reference.compare(logits_of(llm, reference.windows, file.name))
    print(f"{file.name}: {same} of {len(expected)} tensors equal, same ids: {same_ids}, {result}")
    return same == len(expected) and same_ids and result.mean_kl <= MOST_KL


if __name__ == "__main__":
    original, text, *files = sys.argv[1:]
    passed = [check(Path(file), original, Path(text).read_text()) for file in files]
    sys.exit(not all(passed))
