"""Checks the package that is installed in this Python, by serving a request with it."""

import sys
from importlib.metadata import files
from pathlib import Path

import vllm_backend_ops
from server import serve

assert Path(vllm_backend_ops.__file__).is_relative_to(sys.prefix), vllm_backend_ops.__file__
top_level = {file.parts[0] for file in files("vllm-backend-plugin") if file.name != "vllm-backend"}
assert all(name.startswith("vllm_backend_") for name in top_level), top_level

arguments = ["HuggingFaceTB/SmolLM2-135M-Instruct", "--quantization", "smoothquant"]
with serve(arguments, Path("server.log")) as server:
    answer = server.complete(prompt="The capital of France is", max_tokens=4, temperature=0)
text = answer["choices"][0]["text"]
assert "Paris" in text, text
# The other tests have Triton, so only here would vLLM complain that it is missing.
assert "Failed to import Triton" not in (log := server.log.read_text()), log
print(f"Served: {text!r}")
