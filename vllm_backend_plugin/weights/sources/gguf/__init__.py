"""Makes a GGUF file look like the Hugging Face checkpoint that it was converted from."""
