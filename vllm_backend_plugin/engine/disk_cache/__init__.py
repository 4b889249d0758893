"""The prefix cache on disk, which outlasts a restart and can be shared between servers.

When a request ends, the blocks that the cache in memory holds for it are written, a file for each.
A new request reads those that memory lacks while others go on. Any failure only costs the reuse.
"""
