"""Token mixers: attention and recurrences. Each has a spec, which binds to a layer's modules."""
