"""Tiny models through a real engine, with every op in Triton's interpreter."""

import os
from contextlib import contextmanager
from functools import partial

import pytest
import torch

from support.engines import engine, generate, largest_error, quantize, random_prompts, run_scored
from support.families import FAMILIES
from vllm_backend_ops.op import OPS
from vllm_backend_ops.registry import select_backend

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="test_triton.py runs it."),
]
PROMPTS = random_prompts([2, 5, 9])
SAMPLING = {
    "temperature": 0.8,
    "top_k": 40,
    "top_p": 0.9,
    "min_p": 0.01,
    "seed": 7,
    "max_tokens": 3,
}


def answers(llm):
    (drawn,) = generate(llm, PROMPTS[:1], ignore_eos=True, **SAMPLING)
    return run_scored(llm, PROMPTS, new_tokens=2), list(drawn.outputs[0].token_ids)


@contextmanager
def without_references():
    """No op may run its reference, be it bound to that or a kernel that falls back on it."""

    def refuse(name, *_, **__):
        raise AssertionError(f"{name} ran on the reference")

    with pytest.MonkeyPatch.context() as patch:
        for name, op in OPS.items():
            patch.setattr(op, "reference", partial(refuse, name))
            if not op.has_kernel:
                patch.setattr(op, "kernel", op.reference)
        yield


@pytest.mark.parametrize(("family", "bits"), [("Llama", 8), ("Qwen3-MoE", 8), ("Qwen3-MoE", 4)])
def test_it_serves_with_no_op_on_the_reference(family, bits, tmp_path):
    oracle = FAMILIES[family].save(tmp_path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VBP_BACKEND", "cpu")
        select_backend()
        model = quantize(tmp_path, tmp_path / "quantized", calibration_tokens=512, bits=bits)
        with engine(model, dtype="float32") as llm:
            expected, expected_draws = answers(llm)
    select_backend()
    with engine(model, dtype="float32") as llm, without_references():
        assert "triton" in OPS["int8_linear"].kernel.__module__
        scored, draws = answers(llm)

    assert draws == expected_draws
    assert [tokens for tokens, _ in scored] == [tokens for tokens, _ in expected]
    own, other = (torch.cat([logprobs for _, logprobs in each]) for each in (scored, expected))
    errors = (own - other).abs().amax(dim=1)
    # Both do the same sums, until a value lies on a half step and they round it apart.
    assert errors.median() < 1e-4
    assert errors.max() < largest_error(expected, oracle)
