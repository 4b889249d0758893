"""The patches that our kernels, weights and runner need, because vLLM has no hook for them."""
