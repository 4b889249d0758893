"""The grouped and fp8 formats, against weights that are worked out here one by one."""

import pytest
import torch
from torch.nn.functional import pad

from vllm_backend_ops.formats.fp8 import Fp8Weight
from vllm_backend_ops.formats.grouped import GroupedWeight
from vllm_backend_ops.formats.grouped_rows import BITS, encode, encode_floats, shard

INPUTS, SPAN, BLOCKS = 600, 128, 5
NIBBLES = -15 / 8, 1 / 4


def int8(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def fine_factors(kind, *shape):
    """Returns them as they are stored, and what they stand for."""
    if kind == "nibbles":
        stored = torch.randint(16, shape, dtype=torch.uint8)
        return stored, NIBBLES[0] + stored * NIBBLES[1]
    stored = (int8(*shape) ** 3.0 / 128**2).to(torch.float8_e4m3fn) if kind else int8(*shape)
    return stored, stored.float()


def rows_and_weights(bits, group=0, shift=None, outputs=37, fine=None, high_bits=False):
    levels = int8(2 ** (bits + high_bits)) if bits <= 4 else torch.arange(2**bits) - 2 ** (bits - 1)
    levels = torch.tensor([-1, 1]) if bits == 1 else levels
    indices = codes = torch.randint(2**bits, (outputs, INPUTS), dtype=torch.uint8)
    stored = {"scales": torch.randn(outputs, BLOCKS).half() / 64}
    if shift:
        stored[shift] = int8(outputs, BLOCKS) if shift == "zeros" else stored["scales"].flip(0)
    values = dict(stored)
    for name in ["fine_scales", "fine_offsets"][: bool(group) * (1 + (shift == "offsets"))]:
        stored[name], values[name] = fine_factors(fine, outputs, BLOCKS * SPAN // group)
    if high_bits:
        stored["high_bits"] = torch.randint(2, (outputs, BLOCKS * SPAN // 8), dtype=torch.uint8)
        indices = codes + 4 * stored["high_bits"][:, torch.arange(INPUTS) // 8]

    def at(name, absent):
        size = group if name.startswith("fine") else SPAN
        return values[name][:, torch.arange(INPUTS) // size].float() if name in values else absent

    weights = at("scales", 1) * at("fine_scales", 1) * (levels[indices.int()] - at("zeros", 0.0))
    weights -= at("offsets", 0) * at("fine_offsets", 1)
    return encode(codes, levels.tolist(), SPAN, nibbles=NIBBLES, **stored), weights


def loaded(rows, inputs=range(INPUTS)):
    return GroupedWeight.load({"qweight": GroupedWeight.pack(rows)}, inputs)


def multiplied(weight, x):
    return weight.linear(x, None, None, None)


FACTORS = [(0, None), (0, "zeros"), (16, "offsets"), (32, None)]
EVERY_LAYOUT = pytest.mark.parametrize(
    "layout",
    [
        *({"bits": b, "group": g, "shift": s} for b in BITS for g, s in FACTORS),
        {"bits": 4, "group": 32, "fine": "nibbles"},
        {"bits": 3, "group": 16, "fine": "nibbles"},
        {"bits": 2, "group": 16, "fine": "nibbles", "shift": "offsets"},
        {"bits": 2, "group": 16, "fine": "nibbles", "high_bits": True},
        {"bits": 4, "group": 16, "fine": "e4m3"},
    ],
    ids=lambda layout: "-".join(map(str, layout.values())),
)


@EVERY_LAYOUT
def test_the_rows_hold_the_weights_exactly(layout):
    rows, weights = rows_and_weights(**layout)
    assert torch.equal(loaded(rows).rows(torch.arange(37).int(), torch.float32), weights)


@EVERY_LAYOUT
def test_a_token_gets_the_same_bits_in_any_batch(layout, backend):
    (rows, weights), x = rows_and_weights(**layout), torch.randn(150, INPUTS)
    together = multiplied(loaded(rows), x)
    # Each input moves by at most half a step.
    steps = (
        pad(x, (0, 8)).view(150, -1, 32).abs().amax(2).repeat_interleave(32, 1)[:, :INPUTS] / 127
    )
    assert ((together - x @ weights.T).abs() <= steps / 2 @ weights.abs().T).all()
    for size in (1, 3, 4, 5, 17) if backend.name == "cpu" else ():
        assert torch.equal(multiplied(loaded(rows), x[7 : 7 + size]), together[7 : 7 + size])


@pytest.mark.parametrize("value", [-127.0, 127.0])
@pytest.mark.parametrize("tokens", [1, 6])
@pytest.mark.parametrize("bits", BITS[1:])
def test_the_largest_codes_do_not_saturate(bits, tokens, value):
    """AVX2 adds several steps' products up in 16 bits."""
    codes = torch.full((20, 64), 2**bits - 1, dtype=torch.uint8)
    for first in {-(2**bits) // 2, min(0, 128 - 2**bits)}:
        rows = encode(codes, range(first, first + 2**bits), 32, torch.ones(20, 2))
        products = multiplied(loaded(rows, range(64)), torch.full((tokens, 64), value))
        assert (products == 64 * value * (first + 2**bits - 1)).all()


@pytest.mark.parametrize("value", [-127.0, 127.0])
@pytest.mark.parametrize("tokens", [1, 6])
@pytest.mark.parametrize("top", [15, 16])
def test_the_largest_level_of_a_narrow_table_does_not_saturate(top, tokens, value):
    levels, codes = [top, -16, *[0] * 14], torch.zeros(20, 64, dtype=torch.uint8)
    weight = loaded(encode(codes, levels, 32, torch.ones(20, 2)), range(64))
    assert (multiplied(weight, torch.full((tokens, 64), value)) == 64 * value * top).all()


@pytest.mark.parametrize("own", [range(INPUTS), range(200), range(200, 400), range(400, 600)])
def test_a_rank_takes_its_inputs_of_projections_with_different_layouts(own):
    parts = [rows_and_weights(4, 32, "offsets", 20), rows_and_weights(6, 16, None, 9)]
    cut = [shard(rows, own, INPUTS) for rows, _ in parts]
    rows = torch.cat([pad(each, (0, cut[1].shape[1] - each.shape[1])) for each in cut])
    expected = torch.cat([weights for _, weights in parts])[:, own.start : own.stop]
    # A single input in a unit is rounded to itself.
    torch.testing.assert_close(multiplied(loaded(rows, own), torch.eye(len(own))).T, expected)


@pytest.mark.parametrize("own", [range(INPUTS), range(200, 400)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_floats_beside_codes_are_not_rounded_and_ignore_the_batch(dtype, own, backend):
    floats, (coded, _) = torch.randn(21, INPUTS).to(dtype), rows_and_weights(4, 32, fine="nibbles")
    cut = [shard(rows, own, INPUTS) for rows in (encode_floats(floats), coded)]
    rows = torch.cat([pad(each, (0, cut[0].shape[1] - each.shape[1])) for each in cut])
    weight, x = loaded(rows, own), torch.randn(150, len(own))
    read = multiplied(weight, torch.eye(len(own))).T[:21]
    assert torch.equal(read, floats[:, own.start : own.stop].float())
    together = multiplied(weight, x)
    assert torch.equal(together[:, 21:], multiplied(loaded(cut[1], own), x))
    for size in (1, 3, 17, 50) if backend.name == "cpu" else ():
        assert torch.equal(multiplied(weight, x[7 : 7 + size]), together[7 : 7 + size])


def test_a_table_of_many_rows_is_packed_whole():
    rows, weights = rows_and_weights(5, outputs=1100)
    assert torch.equal(loaded(rows).rows(torch.arange(1100).int(), torch.float32), weights)


def test_what_does_not_fit_is_refused():
    codes, scales = torch.zeros(2, 64, dtype=torch.uint8), torch.ones(2, 2)
    with pytest.raises(ValueError, match="do not fit 2 rows of 1 blocks"):
        encode(codes, range(16), 64, scales)
    with pytest.raises(ValueError, match="no blocks of 48"):
        encode(codes, range(16), 48, scales)
    with pytest.raises(ValueError, match="no codes"):
        encode(codes, range(256), 32, scales)
    with pytest.raises(ValueError, match="no codes"):
        encode(codes, (0, 1), 32, scales)
    with pytest.raises(ValueError, match="only int8 fine factors"):
        encode(codes, range(32), 32, scales, fine_scales=codes[:, :2])
    with pytest.raises(ValueError, match="no blocks of 512"):
        encode(codes, range(16), 512, scales[:, :1], fine_scales=int8(2, 16))
    with pytest.raises(ValueError, match="has 64 inputs, not 96"):
        shard(encode(codes, range(16), 32, scales), range(96), 96)
    with pytest.raises(ValueError, match="lacks one of its projections"):
        GroupedWeight.pack(pad(encode(codes, range(16), 32, scales), (0, 0, 0, 1)))


def test_every_finite_fp8_value_is_widened_exactly():
    values = torch.arange(256).to(torch.uint8).view(torch.float8_e4m3fn)
    finite = values.view(torch.uint8)[values.float().isfinite()][:, None]
    tensors = {"qweight": Fp8Weight.pack(finite), "per_channel_scale": torch.ones(254)}
    widened = multiplied(Fp8Weight.load(tensors, range(1)), torch.ones(1, 1))
    assert torch.equal(widened.T, finite.view(values.dtype).float())


def test_fp8_blocks_may_straddle_ranks_and_any_batch_gets_the_same_bits(backend):
    values, scales = torch.randn(70, 300).to(torch.float8_e4m3fn), torch.rand(70, 3)
    tensors = {"qweight": Fp8Weight.pack(values), "per_channel_scale": scales.clone()}
    weight = Fp8Weight.load(tensors | {"group_size": torch.tensor(128)}, range(300, 600))
    x = torch.randn(40, 300)
    expected = x @ (values.float() * scales[:, torch.arange(300, 600) // 128 - 2]).T
    torch.testing.assert_close(together := multiplied(weight, x), expected, rtol=0, atol=1e-4)
    for size in (1, 3, 7) if backend.name == "cpu" else ():
        assert torch.equal(multiplied(weight, x[5 : 5 + size]), together[5 : 5 + size])
