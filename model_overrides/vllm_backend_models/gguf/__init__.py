"""Reads GGUF files, and holds what the families' mappings from GGUF share.

A family's mapping is the `gguf.py` in its folder. Only a start from a GGUF file imports those.
"""
