"""Our forms of vLLM's layers that would otherwise need a GPU. They go in through `register_oot`.

A model that keeps vLLM's forward calls them, and a family's specs bind their weights.
"""
