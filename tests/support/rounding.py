"""Bounds on every token of an int8 model, where one rounding may change all that follows it."""

from functools import partial

import torch
from torch.overrides import TorchFunctionMode

from support.checkpoints import oracle_logprobs, with_plain_int8
from support.engines import run_scored, token_kl
from vllm_backend_ops import ops


class _Unrounded(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.round, torch.Tensor.round):
            return args[0].clone()
        return function(*args, **kwargs or {})


def assert_rounds_as(scored, oracle, share=0.75, tolerance=1e-6):
    """Holds the engine to an oracle that computes the same int8 maths.

    That `share` of the tokens agree to float32's precision. In the others, a value lay on a half
    step and the two rounded it apart. Even if every later rounding then differs, each is only its
    own rounding noise away from the model with unrounded activations. KL is a squared distance, so
    no token may be more than 2² times as far off as the worst one is through that noise.
    """
    errors = token_kl(scored, oracle)
    with _Unrounded():
        unrounded = [(t, oracle_logprobs(oracle, t)[-len(own) :]) for t, own in scored]
    noise = token_kl(unrounded, oracle).max()
    assert errors.quantile(share) < tolerance
    assert errors.max() < max(4 * noise, tolerance), (errors.max(), noise)


class _Routed(TorchFunctionMode):
    """Makes an oracle choose the experts that the engine chose, given as [layers, tokens, k]."""

    def __init__(self, choices, experts):
        super().__init__()
        self._experts = experts
        self._by_layer, self._by_token = iter(choices), iter(choices.transpose(0, 1).flatten(0, 1))

    def __torch_function__(self, function, types, args=(), kwargs=None):
        # A grouped router also ranks its groups, and the experts within each.
        if function in (torch.topk, torch.Tensor.topk) and args[0].shape[-1] == self._experts:
            chosen = next(self._by_token if args[0].ndim == 1 else self._by_layer)
            return args[0].gather(-1, chosen.cpu()), chosen.cpu()
        return function(*args, **kwargs or {})


def assert_worst_routed_token_near_plain_int8(llm, oracle, prompts):
    """Bounds every token of a model with experts. Each prompt must fit in one chunk of the MLP.

    Rounding sends a few tokens to another expert, after which no bound holds. So the oracle and
    the simulation follow the engine's choices, with their own weights for them. Each one's worst
    token is a chance extreme of noise that has the same size, so ours may be twice as far off.
    KL is a squared distance.
    """
    plain, ours, theirs = with_plain_int8(oracle), [], []
    for prompt in prompts:
        choices, widths = [], set()

        def note(op, logits, *options, seen=choices, widths=widths):
            seen.append(op.reference(logits, *options)[0].long())
            widths.add(logits.shape[1])

        with (
            ops.route.observed(partial(note, ops.route)),
            ops.grouped_route.observed(partial(note, ops.grouped_route)),
        ):
            ((tokens, logprobs),) = run_scored(llm, [prompt], new_tokens=1)
        with _Routed(torch.stack(choices), *widths):
            simulated = oracle_logprobs(plain, tokens)
        for errors, scores in ((ours, logprobs), (theirs, simulated)):
            with _Routed(torch.stack(choices), *widths):
                errors.append(token_kl([(tokens, scores)], oracle).max())
    assert max(ours) <= 4 * max(theirs), (max(ours), max(theirs))
