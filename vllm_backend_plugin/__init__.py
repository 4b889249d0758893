"""The vLLM plugin. docs/architecture.md lists its folders, in the order that their imports run.

vLLM imports this package while it is itself being imported, so nothing here may import vLLM.
"""
