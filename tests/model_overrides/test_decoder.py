"""The base functions, with plain callables."""

from itertools import pairwise, product
from types import SimpleNamespace

import pytest
import torch
from vllm.sequence import IntermediateTensors

from vllm_backend_models import (
    decoder_layer_forward_base,
    decoder_model_forward_base,
    decoder_model_forward_base_pp,
    hunyuan_decoder_layer_forward_base,
    hunyuan_decoder_model_forward_base_pp,
)

IDS, POSITIONS = torch.tensor([3, 1, 4]), torch.tensor([7, 8, 9])


@pytest.mark.parametrize("hunyuan", [False, True])
@pytest.mark.parametrize("position_name", ["positions", "position_ids"])
@pytest.mark.parametrize(
    ("from_norm", "fuse_input", "fuse_post"), list(product([False, True], repeat=3))
)
def test_layer(from_norm, fuse_input, fuse_post, position_name, hunyuan):
    """Every part returns a description of its call, so the result spells out the whole flow."""

    def norm(name, fused):
        return lambda x: ((name, x), f"{name} scale") if fused else (name, x)

    def attention(**arguments):
        return (arguments, "new kv") if hunyuan else arguments

    def mlp(x, residual, /, **arguments):
        return "mlp", x, residual, arguments

    def call():
        parts = "p", "h", norm("n1", fuse_input), attention, norm("n2", fuse_post), mlp
        flags = from_norm, position_name, fuse_input, fuse_post
        if hunyuan:
            return hunyuan_decoder_layer_forward_base(*parts, "old kv", *flags)
        return decoder_layer_forward_base(*parts, *flags)

    if from_norm and (fuse_input or fuse_post):
        with pytest.raises(ValueError, match="apply_residual_connection_post_layernorm"):
            call()
        return

    attended = {
        position_name: "p",
        "hidden_states": ("n1", "h"),
        "residual": ("n1", "h") if from_norm else "h",
        "smooth_quant_scale": "n1 scale" if fuse_input else None,
    } | ({"kv_states": "old kv"} if hunyuan else {})
    expected = (
        "mlp",
        ("n2", attended),
        ("n2", attended) if from_norm else attended,
        {"smooth_quant_scale": "n2 scale"} if fuse_post else {},
    )
    assert call() == ((expected, "new kv") if hunyuan else expected)


def spelled_layer(**keywords):
    return decoder_layer_forward_base(
        "p",
        "h",
        lambda x: f"n1({x})",
        lambda hidden_states, residual, **_: f"attn({hidden_states}, {residual})",
        lambda x: f"n2({x})",
        lambda x, residual: f"mlp({x}, {residual})",
        **keywords,
    )


def join(branch, residual):
    return f"[{branch} + {residual}]"


@pytest.mark.parametrize(
    ("keywords", "flow"),
    [
        ({"parallel_residual": True}, "mlp(n2(h), attn(n1(h), h))"),
        ({"attn_join": join}, "mlp(n2([attn(n1(h), None) + h]), [attn(n1(h), None) + h])"),
        ({"mlp_join": join}, "[mlp(n2(attn(n1(h), h)), None) + attn(n1(h), h)]"),
        (
            {"attn_join": join, "mlp_join": join, "parallel_residual": True},
            "[mlp(n2(h), None) + [attn(n1(h), None) + h]]",
        ),
    ],
)
def test_other_ways_to_join_the_residual(keywords, flow):
    assert spelled_layer(**keywords) == flow


def test_a_parallel_residual_cannot_come_from_the_norms():
    with pytest.raises(ValueError, match="one residual"):
        spelled_layer(parallel_residual=True, apply_residual_connection_post_layernorm=True)


def embed(ids):
    return ids[:, None] * torch.tensor([1.0, 2.0])


def make_layers(count):
    return [lambda p, hidden, i=i: (i + 2) * hidden + p[:, None] for i in range(count)]


def run_stages(function, layers, cuts, inputs_embeds=None):
    output, sent = None, []
    for start, end in pairwise([0, *cuts, len(layers)]):
        # Another stage's parts must not be called.
        own = [layer if start <= i < end else None for i, layer in enumerate(layers)]
        first, last = (embed if start == 0 else None), (torch.neg if end == len(layers) else None)
        output = function(IDS, POSITIONS, output, own, start, end, first, last, inputs_embeds)
        if end < len(layers):
            assert isinstance(output, IntermediateTensors)
            sent.append(set(output.tensors))
    return output, sent


def test_model():
    output = decoder_model_forward_base(IDS, POSITIONS, make_layers(2), embed, torch.neg)
    assert torch.equal(output, -(6 * embed(IDS) + 4 * POSITIONS[:, None]))


@pytest.mark.parametrize("cuts", [[], [1], [1, 3], [1, 2, 3]])
@pytest.mark.parametrize("inputs_embeds", [None, embed(IDS + 10)])
def test_stages_equal_the_whole_model(cuts, inputs_embeds):
    layers, ids = make_layers(4), IDS if inputs_embeds is None else IDS + 10
    output, sent = run_stages(decoder_model_forward_base_pp, layers, cuts, inputs_embeds)
    assert torch.equal(output, decoder_model_forward_base(ids, POSITIONS, layers, embed, torch.neg))
    assert sent == [{"hidden_states"}] * len(cuts)


@pytest.mark.parametrize("cuts", [[], [1], [2], [3], [4, 5], [1, 2, 3, 4, 5, 6]])
@pytest.mark.parametrize(
    ("use_cla", "listed"), [(False, 2), (True, 1), (True, 2), (True, 3), (True, 4)]
)
def test_hunyuan_stages_share_keys_and_values(use_cla, listed, cuts):
    factor, received = listed if use_cla else 1, []

    def make_layer(index):
        def layer(positions, hidden, kv_states):
            received.append(kv_states and [int(tensor) for tensor in kv_states])
            # Only a group's first layer need return anything.
            return hidden + 1, None if kv_states else (torch.tensor(index), torch.tensor(-index))

        return layer

    def function(*arguments):
        config = SimpleNamespace(use_cla=use_cla, cla_share_factor=listed)
        return hunyuan_decoder_model_forward_base_pp(config, *arguments)

    output, sent = run_stages(function, list(map(make_layer, range(7))), cuts, embed(IDS + 10))

    assert torch.equal(output, -(embed(IDS + 10) + 7))
    owners = [index // factor * factor for index in range(7)]
    assert received == [None if o == index else [o, -o] for index, o in enumerate(owners)]
    assert [len(names) for names in sent] == [3 if cut % factor else 1 for cut in cuts]


@pytest.mark.parametrize(
    ("ids", "start", "end", "message"),
    [
        (IDS, 1, 2, "starts at layer 1 needs intermediate_tensors"),
        (None, 0, 1, "input_ids or inputs_embeds"),
        (IDS, 1, 1, r"has \[1, 1\)"),
        (IDS, 0, 3, r"2 layers, but this one has \[0, 3\)"),
    ],
)
def test_a_stage_that_cannot_run_says_why(ids, start, end, message):
    with pytest.raises(ValueError, match=message):
        decoder_model_forward_base_pp(ids, POSITIONS, None, make_layers(2), start, end, embed, None)
