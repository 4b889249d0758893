"""Speculative decoding that changes no token.

A sample depends only on its logits, seed and position. So a step samples after every draft, and
keeps its samples for as long as each equals the next draft: they are the very ones that as many
plain steps would have drawn. Drafters only decide how fast that goes.
"""
