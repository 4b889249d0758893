"""Checks a backend's kernels against the references, on seeded random calls.

In a vendor's pytest:

    @pytest.mark.parametrize("op", conformance.OP_NAMES)
    def test_op(op):
        result = conformance.check("chip", op)
        assert result.status != "fail", result.failure
"""

from vllm_backend_ops.conformance.runner import OP_NAMES, Result, check

__all__ = ["OP_NAMES", "Result", "check"]
