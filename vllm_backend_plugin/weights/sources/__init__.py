"""The files that a model comes in: safetensors, PyTorch's or GGUF, on disk or on the hub."""
