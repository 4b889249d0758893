"""The kinds of quantized checkpoint that we read (docs/checkpoints.md), and their vLLM layers."""
