"""Times OpenVINO GenAI. It runs in that package's own environment."""

import json
import sys
import time

import numpy as np
import openvino
import openvino_genai

folder, threads, prompts, new_tokens = json.loads(sys.argv[1])
pipeline = openvino_genai.LLMPipeline(folder, "CPU", INFERENCE_NUM_THREADS=threads)


def generate(tokens: list[list[int]], count: int) -> float:
    """Returns the seconds to the first token."""
    inputs = openvino.Tensor(np.array(tokens, dtype=np.int64))
    result = pipeline.generate(inputs, max_new_tokens=count, ignore_eos=True, do_sample=False)
    assert all(len(answer) == count for answer in result.tokens)
    return result.perf_metrics.get_ttft().mean / 1000


generate([list(range(100, 164))], 4)
start = time.perf_counter()
first = generate(prompts, new_tokens)
seconds = time.perf_counter() - start
print(json.dumps({"all": seconds, "after first token": seconds - first}))
