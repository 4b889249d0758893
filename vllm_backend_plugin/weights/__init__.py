"""Finds a model's weights, loads them into vLLM's layers, and caches what it has packed."""
