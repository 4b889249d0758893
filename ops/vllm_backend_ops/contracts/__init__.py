"""The ops' contracts. Each is a plain PyTorch reference, which is the oracle and the fallback.

Activations are [tokens, width], in float32, bfloat16 or float16, with a dense last dimension.
Arithmetic is float32 throughout, and a float output has its input's dtype.
"""
