"""Gemma 4's assistant: a few narrow layers that attend to the model's keys and values."""

import json
from functools import partial

import torch
from transformers import AutoConfig, Gemma4AssistantConfig, Gemma4AssistantForCausalLM

from support.checkpoints import (
    TINY,
    VOCABULARY,
    update_config,
)
from support.families import GEMMA4
from support.heads.drafting import Drafting, drafting_with, randomized, tiny_saver

WINDOW = 20
"""The sliding window of the Gemma 4 models."""


@torch.no_grad()
def _assistant_logits(model, assistant, tokens, drafts, sliding_keys=WINDOW + 1):
    """Drafts as transformers does after a prompt, where the window lets in one key more.

    `sliding_keys` narrows that to the last so many keys.
    """
    seen = model.model(torch.tensor([tokens[:-1]]), use_cache=False, return_shared_kv_states=True)
    shared = dict(seen.shared_kv_states)
    shared["sliding_attention"] = [x[:, :, -sliding_keys:] for x in shared["sliding_attention"]]
    state, rows = seen.last_hidden_state[:, -1:], []
    for token in [tokens[-1], *drafts]:
        embedding = model.get_input_embeddings()(torch.tensor([[token]]))
        output = assistant(
            inputs_embeds=torch.cat([embedding, state], dim=-1),
            position_ids=torch.tensor([[len(tokens) - 1]]),
            shared_kv_states=shared,
        )
        state, logits = output.last_hidden_state, output.logits[0, 0]
        if assistant.config.use_ordered_embeddings:  # Tokens that it skips get the lowest logit.
            logits = logits.masked_fill(logits == logits.min(), -torch.inf)
        rows.append(logits)
    return torch.stack(rows)


def _save_gemma4(folder, shared, target, assistant_text, **assistant_options):
    """`shared` has the settings of attention that the two must agree on."""
    shared = GEMMA4 | {"sliding_window": WINDOW} | shared
    model = tiny_saver("gemma4_text", 6, **shared, **target)(folder / "model")
    text = TINY | shared | assistant_text
    text |= {
        "hidden_size": 64,
        "intermediate_size": 96,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "num_kv_shared_layers": 3,
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
        "final_logit_softcapping": None,
    }
    config = Gemma4AssistantConfig(
        text_config=AutoConfig.for_model("gemma4_text", **text),
        backbone_hidden_size=TINY["hidden_size"],
        attn_implementation="eager",
        **assistant_options,
    )
    assistant = randomized(Gemma4AssistantForCausalLM(config))
    if config.use_ordered_embeddings:
        assistant.masked_embedding.token_ordering.copy_(torch.randperm(VOCABULARY))
    assistant.save_pretrained(folder / "head")
    # The published ones state the sizes of their full layers in the older keys.
    saved = json.loads((folder / "head" / "config.json").read_text())["text_config"]
    del saved["per_layer_config"]
    older = {key: text.get(key) for key in ("global_head_dim", "num_global_key_value_heads")}
    update_config(folder / "head", text_config=saved | older)
    oracle = partial(_assistant_logits, model, assistant)
    return Drafting(folder / "model", drafting_with("mtp", folder / "head"), oracle)


HEADS = {
    # As the large models are.
    "Gemma 4": partial(
        _save_gemma4,
        shared={"attention_k_eq_v": True, "num_global_key_value_heads": 1},
        target={"hidden_size_per_layer_input": 0},
        assistant_text={},
    ),
    # As the small ones are, whose assistants have fewer query heads than they have.
    "Gemma 4 with centroids": partial(
        _save_gemma4,
        shared={},
        target={
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 32,
            "vocab_size_per_layer_input": VOCABULARY,
        },
        assistant_text={"num_attention_heads": 2},
        use_ordered_embeddings=True,
        num_centroids=37,
        centroid_intermediate_top_k=8,
    ),
}
