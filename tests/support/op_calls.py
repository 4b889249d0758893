"""One small valid call of every op."""

import torch

from vllm_backend_ops import ops
from vllm_backend_ops.formats.grouped import pack_rows
from vllm_backend_ops.formats.grouped_rows import encode


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def valid_calls():
    x = {"x": torch.randn(3, 16)}
    rms = x | {"weight": torch.randn(16), "eps": 1e-5, "residual": torch.randn(3, 16)}
    layer = rms | {"bias": torch.randn(16)}
    quant = {"smooth": torch.rand(16), "rotation": 8}
    gated = {"x": torch.randn(3, 32), "activation": "silu"}
    epilogue = {"bias": torch.randn(5), "residual": torch.randn(3, 5)}
    cache = {"kv_cache": torch.randn(4, 2, 16, 16)}
    write = cache | {"key": x["x"], "value": x["x"], "slots": torch.tensor([0, 1, 63])}
    query = {"query": torch.randn(3, 32)}
    logits = {"logits": torch.randn(3, 10)}
    mixture = x | {
        "expert_ids": int32([[0, 1], [3, 0], [1, 3]]),
        "expert_weights": torch.rand(3, 2),
        "activation": "silu",
        "gate_up_bias": torch.randn(4, 16),
        "down_bias": torch.randn(4, 16),
        "residual": torch.randn(3, 16),
    }
    codes = torch.randint(16, (5, 16), dtype=torch.uint8)
    grouped = {"weight": pack_rows(encode(codes, range(-8, 8), 32, torch.rand(5, 1)))}
    sequences = {
        "slots": int32([3, 1]),
        "query_starts": int32([0, 1, 3]),
        "seq_lens": int32([20, 2]),
    }
    calls = {
        "scaled_add": x | {"scale": 0.5, "other": torch.randn(3, 16), "other_scale": 2.0},
        "activation": x | {"activation": "gelu"},
        "activation_quant": x | quant | {"activation": "gelu"},
        "grouped_linear": x | {"weight": torch.randn(2, 8, 5), "bias": torch.randn(2, 5)},
        "causal_conv": x
        | sequences
        | {"weight": torch.randn(4, 16), "bias": torch.randn(16), "state": torch.randn(4, 3, 16)},
        "rg_lru": x
        | sequences
        | {f"{gate}_gate": torch.randn(3, 2, 8) for gate in ("input", "recurrent")}
        | {f"{gate}_bias": torch.randn(16) for gate in ("input", "recurrent", "output")}
        | {
            "output_gate": torch.randn(3, 16),
            "decay_rates": torch.rand(16),
            "state": torch.randn(4, 16),
        },
        "embedding": {"token_ids": int32([0, 4, 4]), "weight": torch.randn(5, 16)},
        "route": logits | {"top_k": 2, "renormalize": False},
        "stacked_experts": mixture
        | {"gate_up_format": "float", "gate_up": [torch.randn(4, 16, 16)]}
        | {"down_format": "weight_only"}
        | {"down": [torch.ones(4, 16, 8, dtype=torch.int8), torch.rand(4, 16, 2), None]},
        "apply_temperature": logits | {"temperatures": torch.rand(3)},
        "quantize": x | quant,
        "affine_quantize": x | quant | {"static_zero": 3},
        "weight_only_linear": x
        | epilogue
        | {
            "weight": torch.ones(5, 16, dtype=torch.int8),
            "weight_scales": torch.rand(5, 2),
            "weight_zeros": torch.ones(5, 2, dtype=torch.int8),
        },
        "zero_point_terms": {
            "x": torch.ones(3, 16, dtype=torch.int8),
            "residual": torch.randn(3, 5),
        }
        | {f"x_{part}": torch.rand(3) for part in ("scales", "zeros")}
        | {f"weight_{part}": torch.rand(5) for part in ("scales", "zeros", "sums")},
        "rms_norm": rms,
        "layer_norm": layer,
        "rms_norm_quant": rms | quant,
        "layer_norm_quant": layer | quant,
        "gated_activation": gated,
        "gated_activation_quant": gated | quant,
        "linear": x | epilogue | {"weight": torch.randn(5, 16)},
        "int4_embedding": {
            "token_ids": int32([0, 4, 4]),
            "weight": torch.randint(-128, 128, (2, 272), dtype=torch.int8),
            "weight_scales": torch.rand(17),
            "tables": torch.randint(-64, 64, (4096,), dtype=torch.int8),
            "smooth": torch.rand(16),
            "rotation": 8,
        },
        "int8_embedding": {
            "token_ids": int32([0, 4, 4]),
            "weight": ops.pack_int8_weight(torch.arange(80, dtype=torch.int8).view(5, 16)),
            "weight_scales": torch.rand(5),
            "smooth": torch.rand(16),
            "rotation": 8,
        },
        "int8_linear": epilogue
        | {
            "x": torch.ones(3, 16, dtype=torch.int8),
            "x_scales": torch.rand(3),
            "weight": ops.pack_int8_weight(torch.ones(5, 16, dtype=torch.int8)),
            "weight_scales": torch.rand(5),
        },
        "int4_linear": epilogue
        | {
            "x": torch.ones(3, 33, dtype=torch.int8),
            "x_scales": torch.rand(3),
            "weight": torch.ones(1, 2 * 272, dtype=torch.int8),
            "weight_scales": torch.rand(5),
            "tables": torch.ones(4096, dtype=torch.int8),
        },
        "group_scaled_linear": x
        | grouped
        | epilogue
        | {"outputs": 5, "input_order": torch.randperm(16).int(), "smooth": torch.rand(16)},
        "group_scaled_embedding": {"token_ids": int32([0, 4, 4]), "width": 16} | grouped,
        "fp8_linear": x
        | epilogue
        | {"weight": torch.ones(1, 16, 64, dtype=torch.int8), "weight_scales": torch.rand(2, 5)}
        | {"group_size": 8},
        "cache_write": write,
        "rotary_cache_write": write
        | query
        | {
            "positions": torch.arange(3),
            "cos_sin": torch.randn(6, 8),
            "query_norm": torch.randn(8),
            "key_norm": torch.randn(8),
        },
        "paged_attention": cache
        | query
        | {
            "block_table": int32([[0, 1], [3, 2]]),
            "query_starts": int32([0, 1, 3]),
            "seq_lens": int32([20, 2]),
            "scale": 0.3,
            "sinks": torch.randn(4),
            "alibi_slopes": torch.rand(4),
        },
        "filter_logits": logits
        | {"top_k": int32([1, 2, 3]), "top_p": torch.rand(3), "min_p": torch.rand(3)},
        "sample": logits
        | {"temperatures": torch.rand(3), "seeds": torch.arange(3), "positions": torch.arange(3)},
        "token_logprobs": logits | {"token_ids": torch.randint(10, (3, 2))},
        "token_ranks": logits | {"token_ids": torch.arange(3)},
    }
    heads = {"x": torch.randn(3, 2, 8)}
    scan = sequences | {name: torch.randn(3, 2, 8) for name in ("query", "key", "value")}
    scan |= {"time_steps": torch.randn(3, 2, 2), "state": torch.randn(4, 4, 8, 4)}
    scan |= {"step_bias": torch.randn(4), "decay_rates": torch.rand(4)}
    attention = dict(list(calls["paged_attention"].items())[:-1])
    latents = {"kv_cache": torch.randn(4, 1, 16, 16)}
    calls |= {
        "gate": heads | {"gates": torch.randn(3, 2, 8), "activation": "silu"},
        "head_norm": heads | {"weight": torch.randn(2, 8), "eps": 1e-5},
        "join_heads": {"first": heads["x"], "second": torch.randn(3, 2, 5)},
        "gated_delta_rule": scan | {"write_gates": torch.randn(3, 2, 2)},
        "selective_scan": scan | {"skip": torch.randn(4)},
        "grouped_route": calls["route"]
        | {"scoring": "sigmoid", "bias": torch.randn(10), "groups": 2, "scales": torch.rand(10)},
        "span_attention": attention | {"lookaheads": int32([0, 1, 0])},
        "relative_attention": dict(list(attention.items())[:-1]) | {"biases": torch.randn(4, 39)},
        "latent_cache_write": x | latents | {"slots": write["slots"]},
        "latent_attention": dict(list(attention.items())[:-1]) | latents | {"latent_size": 12},
    }
    exchange = {"terms": torch.randn(2, 2, 40), "turns": int32([[0] * 16, [9] * 16])}
    for name in ("sum_ranks", "gather_ranks"):
        calls[name] = x | exchange | {"rank": 0, "timeout_seconds": 1.0}
    int8_cache = {"kv_cache": torch.full((4, 2, 16, 24), 60, dtype=torch.int8)}
    for name in ("int8_cache_write", "rotary_int8_cache_write", "int8_paged_attention"):
        calls[name] = calls[name.replace("int8_", "")] | int8_cache
    return calls


CALLED_OPS = sorted(set(ops.__all__) - {"pack_int8_weight"})
