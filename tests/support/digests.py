"""Lets a test compare weights with those of a library that cannot be installed beside vLLM."""

import hashlib

import torch


def digest(weight):
    assert weight.dtype == torch.float32
    values = (weight.detach() + 0).contiguous()  # The sum makes -0 into 0.
    return hashlib.sha256(str(values.shape).encode() + values.numpy().tobytes()).hexdigest()[:16]
