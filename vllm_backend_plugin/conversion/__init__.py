"""Converts a float model to an int8 or 4-bit checkpoint, and measures the result."""
