"""The callables that the base functions take: the weights of vLLM's modules, run on our ops.

They are plain objects, not modules: vLLM owns the parameters, and a module call costs as much as
a small kernel.
"""
