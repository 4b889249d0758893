"""Patches for bugs that vLLM has on any hardware. Each is removed once vLLM fixes its bug."""
