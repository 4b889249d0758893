"""Writes a made-up Qwen3.5-2B whose MTP head is right three times in four, at every depth.

All weights are dense and random, except for two MLPs that serve as look-up tables. The model's
first maps each token of cycle.py to its successor, so loudly that later layers change nothing.
The head's does the same, but is wrong on a quarter of the tokens, and just as sure of those.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import cycle

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
QWEN3_5_2B = {
    "model_type": "qwen3_5_text",
    "architectures": ["Qwen3_5ForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": cycle.VOCABULARY,
    "hidden_size": 2048,
    "intermediate_size": cycle.LENGTH,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "tie_word_embeddings": True,
    "mtp_num_hidden_layers": 1,
}
SPREAD = 0.02
"""About that of trained weights. With much less, a quantized block's float16 scale underflows."""

Weights = dict[str, torch.Tensor]


def shapes(config: Any) -> dict[str, tuple[int, ...]]:
    """Transformers has no head, but the head's layer is like any layer with full attention."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    found = {name: tuple(each.shape) for name, each in model.named_parameters()}
    layer = model.model.layers[config.layer_types.index("full_attention")]
    found |= {f"mtp.layers.0.{name}": tuple(each.shape) for name, each in layer.named_parameters()}
    for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        found[f"mtp.{norm}.weight"] = (config.hidden_size,)
    return found | {"mtp.fc.weight": (config.hidden_size, 2 * config.hidden_size)}


def store_table(weights: Weights, mlp: str, keys: torch.Tensor, values: torch.Tensor) -> None:
    """Gives each key a neuron, which writes its value.

    Gate times up squares a key's match with the input, so the right neuron is about
    `hidden_size` times as active as any other.
    """
    keys = keys * (SPREAD / keys.std())
    weights[f"{mlp}.gate_proj.weight"].copy_(keys)
    weights[f"{mlp}.up_proj.weight"].copy_(keys)
    weights[f"{mlp}.down_proj.weight"].copy_(values.T)


def make_weights(config: Any) -> Weights:
    torch.manual_seed(0)
    weights = {name: (torch.randn(s) * SPREAD).bfloat16() for name, s in shapes(config).items()}
    for name, weight in weights.items():
        if name.endswith("linear_attn.norm.weight"):
            weight += 1  # Qwen3.5's other norms add this 1 themselves.
        elif name.endswith("dt_bias"):
            weight -= 3  # A state that fades within a few tokens would make denormals.

    # What comes before a table must be quiet, so that the table still recognizes the token.
    weights["model.layers.0.linear_attn.norm.weight"] *= 0.01
    weights["mtp.pre_fc_norm_hidden.weight"] -= 0.75
    weights["mtp.layers.0.input_layernorm.weight"] -= 0.75

    embedding = weights["model.embed_tokens.weight"]
    keys = embedding[list(cycle.tokens())].float()
    store_table(weights, "model.layers.0.mlp", keys, embedding[cycle.successors()])
    projected = keys @ weights["mtp.fc.weight"][:, : config.hidden_size].float().T
    store_table(weights, "mtp.layers.0.mlp", projected, embedding[cycle.guesses()])
    return weights


def write_tokenizer(folder: Path) -> int:
    """Fills up a small tokenizer with words that no text is cut into. Returns its end token."""
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.save_pretrained(folder)
    file = folder / "tokenizer.json"
    content = json.loads(file.read_text())
    words = range(len(tokenizer), cycle.VOCABULARY)
    content["model"]["vocab"] |= {f"Ġword{token}": token for token in words}
    file.write_text(json.dumps(content))
    return tokenizer.eos_token_id


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=24, help="fewer, for a trial; at least 4")
    parser.add_argument("--hidden-size", type=int, default=2048, help="likewise; at least 512")
    args = parser.parse_args()
    sizes = {"num_hidden_layers": args.layers, "hidden_size": args.hidden_size}
    config = AutoConfig.for_model(**QWEN3_5_2B | sizes, eos_token_id=write_tokenizer(args.folder))
    config.save_pretrained(args.folder)
    save_file(make_weights(config), args.folder / "model.safetensors", {"format": "pt"})


if __name__ == "__main__":
    main()
