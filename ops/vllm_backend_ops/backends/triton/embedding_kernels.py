# mypy: allow-untyped-defs, allow-incomplete-defs
"""An id that the table lacks gives zeros, since a kernel cannot raise."""

import triton
import triton.language as tl

from vllm_backend_ops.backends.triton.int4_kernels import locate
from vllm_backend_ops.backends.triton.primitives import load_floats, narrow, rotate


# A table may be a step's hidden states, whose number must not make the kernel compile again.
@triton.jit(do_not_specialize=["vocabulary"])
def embedding_kernel(
    token_ids, weight, weight_stride, scales, tables, smooth, out, vocabulary, width,
    STAGES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    index, cols = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    token = tl.load(token_ids + index).to(tl.int64)
    known = (token >= 0) & (token < vocabulary)
    inside = known & (cols < width)
    if tables is not None:
        ids, codes = locate(weight, weight_stride, token, cols // 32)
        table = tl.load(ids, inside, 0).to(tl.int32) & 255
        code = tl.load(codes + cols % 16, inside, 0).to(tl.int32) >> cols % 32 // 16 * 4 & 15
        row = load_floats(tables, 16 * table + code, inside)
    else:
        row = load_floats(weight, token * weight_stride + cols, inside)
    if scales is not None:
        row = rotate(row * load_floats(scales, token, known), STAGES)
        row *= load_floats(smooth, cols, inside)
    tl.store(out + index * width + cols, narrow(row, out.dtype.element_ty), cols < width)
