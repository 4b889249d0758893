"""Our platform, and the worker, model runner and scheduler that it gives vLLM.

vLLM imports this package early, so nothing here may import its configuration.
"""
