"""Tiny models with a head that drafts tokens, saved as the published ones are, and their oracles.

No oracle keeps a cache or uses the plugin's code. Each computes a whole sequence again.
"""

import copy
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoConfig, Gemma4AssistantConfig, Gemma4AssistantForCausalLM
from transformers.modeling_layers import MtpLayer
from transformers.models.llama import modeling_llama as llama

from support.checkpoints import (
    LLAMA3_ROTARY,
    TINY,
    VOCABULARY,
    random_values,
    randomize_buffers,
    save_tiny,
    update_config,
)
from support.families import DELTA_NET, GEMMA4, GROUPED_EXPERTS, LATENT, QWEN_EXPERTS, TIED
from support.gguf_models import ORIGINALS, Original, _values, with_rounded_inputs
from support.images import save_qwen3_5

GGUF_FIXTURES = Path(__file__).parents[1] / "fixtures" / "gguf-heads"
WINDOW = 20
"""The sliding window of the Gemma 4 models."""


@dataclass
class Drafting:
    model: Path
    speculative_config: dict | None
    """None where the head is inside the model's checkpoint."""
    oracle: Callable[[list[int], list[int]], torch.Tensor]
    """Takes all known tokens and some drafts, and returns a row of logits more than the drafts.

    Row d is for the token after `tokens + drafts[:d]`. The model has seen all of `tokens` but the
    last, and no draft. A token that the head cannot give has -inf.
    """


def _randomized(head):
    for name, parameter in head.named_parameters():
        parameter.data = random_values(name, parameter.shape)
    randomize_buffers(head)
    return head.eval()


def _speculative_config(method, folder):
    return {"method": method, "model": str(folder), "num_speculative_tokens": 3}


def _causal_mask(length):
    return torch.full((1, 1, length, length), -torch.inf).triu(1)


def _chained(run_head, states, next_tokens, drafts):
    """Runs a head on pairs of a state and the next token. Each draft adds a pair."""
    rows = []
    for count in range(len(drafts) + 1):
        outputs, logits = run_head(states, torch.tensor([[*next_tokens, *drafts[:count]]]))
        states = torch.cat([states, outputs[:, -1:]], dim=1)
        rows.append(logits[0, -1])
    return torch.stack(rows)


# Multi-token prediction (MTP): one more layer, in the model's own checkpoint.

_QWEN_NAMES = {
    "mtp_block": "mtp.layers.0",
    "enorm": "mtp.pre_fc_norm_embedding",
    "hnorm": "mtp.pre_fc_norm_hidden",
    "eh_proj": "mtp.fc",
    "post_norm": "mtp.norm",
}
_LAST_LAYER_NAMES = {
    "mtp_block": "model.layers.{}",
    "enorm": "model.layers.{}.enorm",
    "hnorm": "model.layers.{}.hnorm",
    "eh_proj": "model.layers.{}.eh_proj",
    "post_norm": "model.layers.{}.shared_head.norm",
}


def _one_more_layer(config):
    """Returns the settings that append a layer of the kind that a head has."""
    settings = {"num_hidden_layers": config.num_hidden_layers + 1}
    for key, kind in ("layer_types", "full_attention"), ("mlp_layer_types", "sparse"):
        if kinds := getattr(config, key, None):
            settings[key] = [*kinds, kind]
    return settings


def _mtp_head(model):
    decoder = model.get_decoder()
    config = copy.deepcopy(decoder.config)
    config.update(_one_more_layer(config))
    return MtpLayer(config, type(decoder.layers[0]), type(decoder.norm), len(decoder.layers)).eval()


@torch.no_grad()
def _mtp_logits(model, head, tokens, drafts, as_llama_cpp=False):
    """llama.cpp gives a head one more pair at the start: a state of zeros and the first token."""
    decoder = model.get_decoder()

    def run_head(states, next_tokens):
        length = next_tokens.shape[1]
        positions = torch.arange(1, length + 1)[None]
        angles = decoder.rotary_emb(states, positions)
        embeddings = decoder.embed_tokens(next_tokens)
        outputs = head(embeddings, states, angles, _causal_mask(length), positions, None)
        return outputs, model.lm_head(outputs)

    states = decoder(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state
    if as_llama_cpp:
        return _chained(run_head, nn.functional.pad(states, (0, 0, 1, 0)), tokens, drafts)
    return _chained(run_head, states, tokens[1:], drafts)


def _with_separate_experts(tensors):
    separate = {}
    for name, tensor in tensors.items():
        experts, _, last = name.rpartition(".")
        parts = {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}.get(last)
        if parts is None:
            separate[name] = tensor
            continue
        for index, expert in enumerate(tensor):
            for part, weight in zip(parts, expert.chunk(len(parts)), strict=True):
                separate[f"{experts}.{index}.{part}.weight"] = weight
    return separate


def add_mtp_head(folder, model, head, stacked_experts=False):
    """Adds the head's tensors and settings to the model's checkpoint."""
    text_config = model.config.get_text_config()
    is_qwen, index = text_config.model_type.startswith("qwen"), text_config.num_hidden_layers
    names, tensors = _QWEN_NAMES if is_qwen else _LAST_LAYER_NAMES, {}
    for name, tensor in head.state_dict().items():
        module, _, rest = name.partition(".")
        tensors[f"{names[module].format(index)}.{rest}"] = tensor
    config = json.loads((folder / "config.json").read_text())
    if not is_qwen:
        tensors[f"model.layers.{index}.embed_tokens.weight"] = model.model.embed_tokens.weight
        tensors[f"model.layers.{index}.shared_head.head.weight"] = model.lm_head.weight
        config.pop("num_mtp_layers", None)  # It is transformers' newer name for the same.
        config["num_nextn_predict_layers"] = 1
    elif text_config.model_type != "qwen3_next":  # Its config does not mention its head.
        settings = {"mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False}
        config.get("text_config", config).update(settings)
    tensors = tensors if stacked_experts else _with_separate_experts(tensors)
    tensors = load_file(file := folder / "model.safetensors") | tensors
    save_file({name: x.detach().clone() for name, x in tensors.items()}, file, {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))


def _save_mtp(folder, save_model, stacked_experts=False):
    model = save_model(folder)
    head = _randomized(_mtp_head(model))
    add_mtp_head(folder, model, head, stacked_experts)
    return Drafting(folder, None, partial(_mtp_logits, model, head))


def _tiny(model_type, layers=3, **options):
    return partial(save_tiny, model_type=model_type, num_hidden_layers=layers, **options)


def _save_qwen3_5_moe(folder):
    """The published models have all experts of a layer in two tensors, as transformers has."""
    model = _tiny("qwen3_5_moe_text", **DELTA_NET, **QWEN_EXPERTS)(folder)
    save_file(model.state_dict(), folder / "model.safetensors")
    return model


# Gemma 4's assistant: a few narrow layers that attend to the model's keys and values.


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
    model = _tiny("gemma4_text", 6, **shared, **target)(folder / "model")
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
    assistant = _randomized(Gemma4AssistantForCausalLM(config))
    if config.use_ordered_embeddings:
        assistant.masked_embedding.token_ordering.copy_(torch.randperm(VOCABULARY))
    assistant.save_pretrained(folder / "head")
    # The published ones state the sizes of their full layers in the older keys.
    saved = json.loads((folder / "head" / "config.json").read_text())["text_config"]
    del saved["per_layer_config"]
    older = {key: text.get(key) for key in ("global_head_dim", "num_global_key_value_heads")}
    update_config(folder / "head", text_config=saved | older)
    oracle = partial(_assistant_logits, model, assistant)
    return Drafting(folder / "model", _speculative_config("mtp", folder / "head"), oracle)


# EAGLE3: one Llama layer, on the states that enter three of the model's layers.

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
        attended, _ = layer.self_attn(both, angles, _causal_mask(length))
        states = attended + (normed if self.norm_before_residual else states)
        states = states + layer.mlp(layer.post_attention_layernorm(states))
        logits = torch.full((1, length, VOCABULARY), -torch.inf)
        logits[..., self.t2d] = self.lm_head(self.norm(states))
        return states, logits


@torch.no_grad()
def _eagle3_logits(model, head, embed, layers, tokens, drafts):
    seen = model(torch.tensor([tokens[:-1]]), use_cache=False, output_hidden_states=True)
    states = head.fc(torch.cat([seen.hidden_states[layer] for layer in layers], dim=-1))
    return _chained(lambda states, ids: head(states, embed(ids)), states, tokens[1:], drafts)


def _save_eagle3_target(folder):
    (folder / "head").mkdir(parents=True)
    return _tiny("llama", 8, rope_parameters=LLAMA3_ROTARY)(folder / "model")


def _save_eagle3(folder):
    model, head = _save_eagle3_target(folder), _randomized(_Eagle3(norm_before_residual=False))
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
    return Drafting(folder / "model", _speculative_config("eagle3", folder / "head"), oracle)


def _save_eagle3_for_speculators(folder):
    model, head = _save_eagle3_target(folder), _Eagle3(norm_before_residual=True)
    head.embed_tokens = nn.Embedding(VOCABULARY, TINY["hidden_size"])
    head, layers = _randomized(head), [1, 3, 6]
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
    return Drafting(folder / "model", _speculative_config("eagle3", folder / "head"), oracle)


HEADS: dict[str, Callable[[Path], Drafting]] = {
    "Qwen3.5": partial(_save_mtp, save_model=_tiny("qwen3_5_text", **DELTA_NET, **TIED)),
    # Qwen3.5 has a tensor for each of its head's experts. Qwen3.6 stacks them as the model's.
    "Qwen3.5 MoE": partial(_save_mtp, save_model=_save_qwen3_5_moe),
    "Qwen3.6 MoE": partial(_save_mtp, save_model=_save_qwen3_5_moe, stacked_experts=True),
    "Qwen3.5 with images": partial(_save_mtp, save_model=lambda folder: save_qwen3_5(folder)[0]),
    "Qwen3-Next": partial(_save_mtp, save_model=_tiny("qwen3_next", **DELTA_NET, **QWEN_EXPERTS)),
    "GLM-4-MoE": partial(
        _save_mtp,
        save_model=_tiny("glm4_moe", use_qk_norm=True, attention_bias=True, **GROUPED_EXPERTS),
    ),
    "DeepSeek-V3": partial(
        _save_mtp, save_model=_tiny("deepseek_v3", q_lora_rank=64, **LATENT, **GROUPED_EXPERTS)
    ),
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
    "EAGLE3": _save_eagle3,
    "EAGLE3 speculators": _save_eagle3_for_speculators,
}


# The models that the files in fixtures/gguf-heads were made from.


def _changed(original, options):
    return replace(original, options=original.options | options)


# llama.cpp runs these only with keys as wide as values, and rotary sections that fit in a head.
_SQUARE_STATE = {"linear_key_head_dim": 32}
_SECTIONS = {
    "rope_parameters": {"rope_type": "default", "rope_theta": 1000.0, "partial_rotary_factor": 0.5}
    | {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
}
GGUF_ORIGINALS = {
    "qwen3.5": _changed(ORIGINALS["qwen3.5"], _SQUARE_STATE | _SECTIONS),
    "qwen3.5-moe": _changed(ORIGINALS["qwen3.5-moe"], _SQUARE_STATE | _SECTIONS),
    "qwen3-next": _changed(ORIGINALS["qwen3-next"], _SQUARE_STATE),
    "glm4-moe": ORIGINALS["glm4-moe"],
    # The converter drops DeepSeek-V3's head, but keeps GLM-4.7-Flash's, which is of its kind.
    # Without `scoring_func`, llama.cpp knows the router only at the published depth and vocabulary.
    "deepseek2": Original(
        "glm4_moe_lite",
        "glm4",
        ORIGINALS["deepseek-v3"].options
        | {"rope_parameters": {"rope_type": "default", "rope_theta": 1000.0}}
        | {"scoring_func": "sigmoid"},
    ),
}


def gguf_fixture(name):
    return GGUF_FIXTURES / f"{name}-Q4_0.gguf"


def gguf_original(name):
    """Returns the model and its head. Their weights lie on Q4_0's grid, so a file is exact."""
    original = GGUF_ORIGINALS[name]
    model = original.model()
    head = _mtp_head(model)
    for key, parameter in head.named_parameters():
        parameter.data = _values(key, parameter.shape, list(range(8)), 8)
    head.mtp_block = _changed(original, _one_more_layer(model.config)).model().model.layers[-1]
    return model, head


def gguf_oracle(name, rounded=False):
    """Returns an oracle like `Drafting`'s, which also takes `as_llama_cpp`.

    With `rounded`, each quantized linear rounds its inputs as the kernels do.
    """
    model, head = gguf_original(name)
    if rounded:
        model, head = with_rounded_inputs(model), with_rounded_inputs(head)
        # Rounding llama.cpp's state of zeros divides zero by zero.
        head.eh_proj.register_forward_pre_hook(lambda _, inputs: inputs[0].nan_to_num())
    return partial(_mtp_logits, model, head)


def llama_cpp_drafts(name, kind="Q4_0"):
    """Returns cases of what llama.cpp drafted, each with `tokens`, `drafts` and `probabilities`.

    A probability is the draft's share among the ten likeliest tokens, to three places. The kind
    F32 is the file before it was quantized: the same weights, with no rounding of their inputs.
    """
    return json.loads((GGUF_FIXTURES / "drafts.json").read_text())[f"{name}-{kind}"]
