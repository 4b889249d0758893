import pytest
import torch

from vllm_backend_ops import PerToken, compute_in_loop


def project(x, weight, scales=None, residual=None):
    y = (x.long() @ weight).double()
    return y if scales is None else y * scales[:, None] + residual


@pytest.mark.parametrize("rows", [0, 1, 4, 5, 12, 13])
@pytest.mark.parametrize("feature_size", [None, 3])
def test_equals_one_call(rows, feature_size):
    x = torch.randint(-9, 9, (rows, 5), dtype=torch.int8)
    weight = torch.randint(-9, 9, (5, 3))  # with five tokens it has as many rows, and stays whole
    scales, residual = torch.rand(rows), torch.rand(rows, 3)
    marked = {"scales": PerToken(scales), "residual": PerToken(residual)}

    output = compute_in_loop(project, x, 4, feature_size, weight=weight, **marked)

    assert output.dtype == torch.float64
    assert torch.equal(output, project(x, weight, scales, residual))


def test_func_sees_no_more_than_a_chunk():
    seen = []

    def record(x, absent):
        seen.append((len(x), absent))
        return x

    x = torch.rand(10, 2, 3)
    assert torch.equal(compute_in_loop(record, x, 4, absent=PerToken(None)), x)
    assert seen == [(4, None), (4, None), (2, None)]


def test_one_chunk_is_one_direct_call():
    x = torch.rand(4, 2)
    assert compute_in_loop(lambda same: same, x, 4) is x


@pytest.mark.parametrize(
    ("func", "arguments", "message"),
    [
        (torch.neg, {"chunk_size": 0}, "at least 1"),
        (torch.neg, {"chunk_size": 4, "feature_size": 9}, "feature_size is 9"),
        (lambda x: x[:1], {"chunk_size": 4}, "1 rows for 4"),
        (torch.add, {"chunk_size": 4, "other": PerToken(torch.ones(3))}, "other is marked"),
    ],
)
def test_misuse_is_named(func, arguments, message):
    with pytest.raises(ValueError, match=message):
        compute_in_loop(func, torch.ones(10, 2), **arguments)
