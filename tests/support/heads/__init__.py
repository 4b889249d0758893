"""Tiny models with a head that drafts tokens, saved as the published ones are, and their oracles.

No oracle keeps a cache or uses the plugin's code. Each computes a whole sequence again.
"""

from support.heads import assistant, eagle3, mtp

HEADS = mtp.HEADS | assistant.HEADS | eagle3.HEADS
