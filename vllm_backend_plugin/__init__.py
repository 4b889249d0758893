"""The vLLM plugin: platform, worker, attention backend and quantization.

vLLM imports this package while it is itself being imported, so nothing here may import vLLM.
"""
