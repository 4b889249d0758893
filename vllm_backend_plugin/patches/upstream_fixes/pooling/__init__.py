"""Patches that make embeddings and reranking those of sentence-transformers."""
