"""What sentence-transformers' files say of a checkpoint, and the pooler that obeys them."""
