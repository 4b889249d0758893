"""Turns the user's arguments into a config and a load plan, or into a refusal.

The platform imports this package early, so nothing here may import vLLM's configuration.
"""
