"""Drafting heads, which guess further tokens from the hidden states of the served model."""
