"""Reads the pooling, prompts and further layers that sentence-transformers' files describe."""
