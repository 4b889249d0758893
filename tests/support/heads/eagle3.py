"""EAGLE3: one Llama layer, on the states that enter three of the model's layers."""

import json
from functools import partial

import torch
from safetensors.torch import save_file
from torch import nn
from transformers import AutoConfig
from transformers.models.llama import modeling_llama as llama

from support.checkpoints import (
    LLAMA3_ROTARY,
    TINY,
    VOCABULARY,
)
from support.heads.drafting import (
    Drafting,
    causal_mask,
    chained,
    drafting_with,
    randomized,
    tiny_saver,
)

_DRAFT_VOCABULARY = 101
# A head's rotary embedding, MLP and norms need not be like its model's.
_EAGLE3_LAYER = TINY | {
    "model_type": "llama",
    "num_hidden_layers": 1,
    "intermediate_size": 160,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
    "tie_word_embeddings": False,
}


class _Eagle3(nn.Module):
    """Its tensors have the names that the method's authors gave them."""

    def __init__(self, norm_before_residual):
        super().__init__()
        config = AutoConfig.for_model(**_EAGLE3_LAYER, attn_implementation="eager")
        width, self.norm_before_residual = config.hidden_size, norm_before_residual
        self.fc = nn.Linear(3 * width, width, bias=False)
        self.midlayer = llama.LlamaDecoderLayer(config, 0)
        self.midlayer.hidden_norm = llama.LlamaRMSNorm(width, config.rms_norm_eps)
        for name in "q_proj", "k_proj", "v_proj":
            outputs = getattr(self.midlayer.self_attn, name).out_features
            setattr(self.midlayer.self_attn, name, nn.Linear(2 * width, outputs, bias=False))
        self.rotary = llama.LlamaRotaryEmbedding(config)
        self.norm = llama.LlamaRMSNorm(width, config.rms_norm_eps)
        self.lm_head = nn.Linear(width, _DRAFT_VOCABULARY, bias=False)
        kept = torch.randperm(VOCABULARY)[:_DRAFT_VOCABULARY].sort().values
        self.register_buffer("d2t", kept - torch.arange(len(kept)))
        self.register_buffer("t2d", torch.isin(torch.arange(VOCABULARY), kept))

    def forward(self, states, embeddings):
        """Returns the states from before its last norm, which are fed back, and the logits."""
        layer, length = self.midlayer, states.shape[1]
        normed = layer.hidden_norm(states)
        both = torch.cat([layer.input_layernorm(embeddings), normed], dim=-1)
        angles = self.rotary(states, torch.arange(length)[None])
        attended, _ = layer.self_attn(both, angles, causal_mask(length))
        states = attended + (normed if self.norm_before_residual else states)
        states = states + layer.mlp(layer.post_attention_layernorm(states))
        logits = torch.full((1, length, VOCABULARY), -torch.inf)
        logits[..., self.t2d] = self.lm_head(self.norm(states))
        return states, logits


@torch.no_grad()
def _eagle3_logits(model, head, embed, layers, tokens, drafts):
    seen = model(torch.tensor([tokens[:-1]]), use_cache=False, output_hidden_states=True)
    states = head.fc(torch.cat([seen.hidden_states[layer] for layer in layers], dim=-1))
    return chained(lambda states, ids: head(states, embed(ids)), states, tokens[1:], drafts)


def _save_eagle3_target(folder):
    (folder / "head").mkdir(parents=True)
    return tiny_saver("llama", 8, rope_parameters=LLAMA3_ROTARY)(folder / "model")


def _save_eagle3(folder):
    model, head = _save_eagle3_target(folder), randomized(_Eagle3(norm_before_residual=False))
    config = _EAGLE3_LAYER | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "draft_vocab_size": _DRAFT_VOCABULARY,
        "torch_dtype": "float32",
    }
    (folder / "head" / "config.json").write_text(json.dumps(config))
    torch.save(head.state_dict(), folder / "head" / "pytorch_model.bin")
    count = model.config.num_hidden_layers
    layers = 2, count // 2, count - 3
    oracle = partial(_eagle3_logits, model, head, model.model.embed_tokens, layers)
    return Drafting(folder / "model", drafting_with("eagle3", folder / "head"), oracle)


def _save_eagle3_for_speculators(folder):
    model, head = _save_eagle3_target(folder), _Eagle3(norm_before_residual=True)
    head.embed_tokens = nn.Embedding(VOCABULARY, TINY["hidden_size"])
    head, layers = randomized(head), [1, 3, 6]
    greedy = {"proposal_type": "greedy", "accept_tolerance": 0.0, "verifier_accept_k": 1}
    verifier = {"name_or_path": str(folder / "model"), "architectures": ["LlamaForCausalLM"]}
    config = {
        "architectures": ["Eagle3Speculator"],
        "speculators_model_type": "eagle3",
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [greedy | {"speculative_tokens": 3}],
            "verifier": verifier,
        },
        "transformer_layer_config": _EAGLE3_LAYER,
        "draft_vocab_size": _DRAFT_VOCABULARY,
        "target_hidden_size": None,
        "norm_before_residual": True,
        "eagle_aux_hidden_state_layer_ids": layers,
        "torch_dtype": "float32",
    }
    (folder / "head" / "config.json").write_text(json.dumps(config))
    tensors = {name.replace("midlayer.", "layers.0."): x for name, x in head.state_dict().items()}
    save_file(tensors, folder / "head" / "model.safetensors", {"format": "pt"})
    oracle = partial(_eagle3_logits, model, head, head.embed_tokens, layers)
    return Drafting(folder / "model", drafting_with("eagle3", folder / "head"), oracle)


HEADS = {
    "EAGLE3": _save_eagle3,
    "EAGLE3 speculators": _save_eagle3_for_speculators,
}
