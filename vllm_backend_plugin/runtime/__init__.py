"""Puts a loaded model on the fused decoder and runs its steps, on our platform or another."""
