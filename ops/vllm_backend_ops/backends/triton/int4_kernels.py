# mypy: allow-untyped-defs, allow-incomplete-defs
"""Reads 4-bit panels. A table's 16 levels fill four registers, and byte permutes look them up."""

import triton
import triton.language as tl


@triton.jit
def _permute(low, high, choices, PTX: tl.constexpr):
    """Each of the four lowest nibbles of `choices` picks one of the 8 bytes of `low` and `high`."""
    if PTX:
        picked = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, choices], tl.int32, True, 1
        )
    else:
        picked = 0
        for byte in tl.static_range(4):
            choice = choices >> 4 * byte
            source = tl.where((choice & 4) == 0, low, high)
            picked |= (source >> (choice & 3) * 8 & 255) << 8 * byte
    return picked


@triton.jit
def _add_products(left, right, sums, PTX: tl.constexpr):
    """Adds the products of the four int8 values in each word of `left` and `right`."""
    if PTX:
        sums = tl.inline_asm_elementwise(
            "dp4a.s32.s32 $0, $1, $2, $3;", "=r,r,r,r", [left, right, sums], tl.int32, True, 1
        )
    else:
        for byte in tl.static_range(4):
            sums += (left << 8 * byte >> 24) * (right << 8 * byte >> 24)
    return sums


@triton.jit
def locate(weight, panel_stride, outputs, groups):
    """Points to the table ids of these outputs and groups, and to the first of their codes."""
    place = outputs % 4 * 4 + outputs % 16 // 4
    blocks = weight + (outputs // 16).to(tl.int64) * panel_stride + groups * 272
    return blocks + place, blocks + 16 + 16 * place


@triton.jit
def _level_words(weight, panel_stride, tables, outputs, groups, inside, PTX: tl.constexpr):
    """Returns each group's first 16 levels and its last 16, both as [groups, outputs, 4] words.

    In that order, neighbouring threads take neighbouring outputs, whose codes are adjacent.
    """
    ids, codes = locate(weight, panel_stride, outputs[None, :], groups[:, None])
    words = tl.arange(0, 4)[None, None, :]
    codes = tl.load(codes.to(tl.pointer_type(tl.int32))[:, :, None] + words, inside[:, None, None])
    ids = tl.load(ids, inside[:, None]).to(tl.int32) & 255
    table = tl.load(tables.to(tl.pointer_type(tl.int32)) + 4 * ids[:, :, None] + words)
    even, odd = tl.split(tl.reshape(table, groups.shape[0], outputs.shape[0], 1, 2, 2))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)

    # A code's low three bits pick a level in each half of the table, and its top bit the half.
    within, half = codes & 0x77777777, codes >> 1 & 0x44444444 | 0x32103210
    front = _permute(
        _permute(first, second, within, PTX), _permute(third, fourth, within, PTX), half, PTX
    )
    within, half = within >> 16, half >> 16
    back = _permute(
        _permute(first, second, within, PTX), _permute(third, fourth, within, PTX), half, PTX
    )
    # A byte holds the codes of two inputs that lie 16 apart.
    return _permute(front, back, 0x6420, PTX), _permute(front, back, 0x7531, PTX)


@triton.jit
def load_levels(
    weight, panel_stride, tables, outputs, start,
    INPUTS: tl.constexpr, DEPTH: tl.constexpr, PTX: tl.constexpr,
):  # fmt: skip
    """Returns the int8 [DEPTH, outputs] tile from input `start` on. Past INPUTS it is arbitrary."""
    groups = start // 32 + tl.arange(0, DEPTH // 32)
    low, high = _level_words(
        weight, panel_stride, tables, outputs, groups, groups * 32 < INPUTS, PTX
    )
    words = tl.permute(tl.join(low, high), 1, 0, 3, 2)
    even = tl.join(words.to(tl.int8), (words >> 16).to(tl.int8))
    odd = tl.join((words >> 8).to(tl.int8), (words >> 24).to(tl.int8))
    return tl.trans(tl.reshape(tl.join(even, odd), outputs.shape[0], DEPTH))


@triton.jit
def stream_levels(
    x, weight, panel_stride, tables, outputs,
    INPUTS: tl.constexpr, DEPTH: tl.constexpr, PTX: tl.constexpr,
):  # fmt: skip
    """Returns one token's [1, outputs] sums. The levels never leave the registers."""
    x = x.to(tl.pointer_type(tl.int32))
    sums = tl.zeros((DEPTH // 32, outputs.shape[0], 4), tl.int32)
    for start in range(0, INPUTS // 32, DEPTH // 32):
        groups = start + tl.arange(0, DEPTH // 32)
        inside = groups < INPUTS // 32
        low, high = _level_words(weight, panel_stride, tables, outputs, groups, inside, PTX)
        inputs = x + 8 * groups[:, None, None] + tl.arange(0, 4)[None, None, :]
        inputs = tl.broadcast_to(inputs, sums.shape)
        sums = _add_products(low, tl.load(inputs, inside[:, None, None], 0), sums, PTX)
        sums = _add_products(high, tl.load(inputs + 4, inside[:, None, None], 0), sums, PTX)
    return tl.sum(tl.sum(sums, axis=2), axis=0)[None, :]
