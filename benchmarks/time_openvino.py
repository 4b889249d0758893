"""Times OpenVINO GenAI. It runs in that package's own environment."""

import json
import sys
import time

import numpy as np
import openvino
import openvino_genai

folder, threads, prompts, new_tokens = json.loads(sys.argv[1])
pipeline = openvino_genai.ContinuousBatchingPipeline(
    folder, openvino_genai.SchedulerConfig(), "CPU", {"INFERENCE_NUM_THREADS": threads}
)


def generate(tokens: list[list[int]], count: int) -> float:
    """Returns the seconds to the first token."""
    inputs = [openvino.Tensor(np.array([prompt], dtype=np.int64)) for prompt in tokens]
    config = openvino_genai.GenerationConfig(max_new_tokens=count, ignore_eos=True)
    results = pipeline.generate(inputs, [config] * len(inputs))
    assert all(len(result.m_generation_ids[0]) == count for result in results)
    return results[0].perf_metrics.get_ttft().mean / 1000


generate([list(range(100, 164))], 4)
start = time.perf_counter()
first = generate(prompts, new_tokens)
seconds = time.perf_counter() - start
print(json.dumps({"all": seconds, "after first token": seconds - first}))
