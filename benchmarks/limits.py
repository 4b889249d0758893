"""The machine's limits, and the rate that they would allow."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any

from vllm_backend_ops.registry import load_backend
from work import Work

_HERE = Path(__file__).resolve().parent


class Limits:
    def __init__(self, scratch: Path, threads: int) -> None:
        self.isa = load_backend("cpu").device.description
        self._command = [str(scratch / "limits"), str(threads)]
        vectors = "avx512_vnni" if self.isa == "amx" else self.isa.replace("-", "_")
        header = f'-DVBP_ISA_HEADER="isa/{vectors}.h"'
        options = ["-std=c++20", "-O3", "-march=native", "-pthread", "-DVBP_ISA=native", header]
        sources = [f"-I{_HERE.parent / 'ops/csrc'}", str(_HERE / "limits.cpp")]
        compiler = os.environ.get("CXX", "c++")
        subprocess.run([compiler, *options, *sources, "-o", self._command[0]], check=True)

    def measure(self) -> dict[str, float]:
        """Bytes read, and int8, float and bfloat16 multiply-adds, in a second."""
        return json.loads(subprocess.check_output(self._command))


def best_rate(work: Work, config: Any, bits: float, limits: dict[str, float]) -> float:
    """For a Llama, if each step took only the longer of its reads and its products.

    The head counts at the linears' bits, so the limit is a little high where it keeps more.
    """
    width, layers = config.hidden_size, config.num_hidden_layers
    kv_width = width // config.num_attention_heads * config.num_key_value_heads
    body = layers * width * (2 * width + 2 * kv_width + 3 * config.intermediate_size)
    head = width * config.vocab_size

    def step(tokens: int, length: int) -> float:
        weights = (body + head) * bits / 8
        read = weights + work.requests * length * layers * 2 * kv_width * 2
        linears = (tokens * body + head) / limits["int8" if bits <= 8 else "bfloat16"]
        attention = tokens * (length - tokens / 2) * layers * 2 * width / limits["float"]
        return max(read / limits["bytes"], work.requests * (linears + attention))

    start = work.context + work.prompt
    prefill = step(work.prompt, start) if work.prompt else 0
    return work.tokens / (prefill + sum(step(1, start + i + 1) for i in range(work.output)))
