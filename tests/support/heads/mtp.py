"""Multi-token prediction (MTP): one more layer, in the model's own checkpoint."""

import copy
import json
from functools import partial

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.modeling_layers import MtpLayer

from support.families import DELTA_NET, GROUPED_EXPERTS, LATENT, QWEN_EXPERTS, TIED
from support.heads.drafting import Drafting, causal_mask, chained, randomized, tiny_saver
from support.images import save_qwen3_5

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


def one_more_layer(config):
    """Returns the settings that append a layer of the kind that a head has."""
    settings = {"num_hidden_layers": config.num_hidden_layers + 1}
    for key, kind in ("layer_types", "full_attention"), ("mlp_layer_types", "sparse"):
        if kinds := getattr(config, key, None):
            settings[key] = [*kinds, kind]
    return settings


def mtp_head(model):
    decoder = model.get_decoder()
    config = copy.deepcopy(decoder.config)
    config.update(one_more_layer(config))
    return MtpLayer(config, type(decoder.layers[0]), type(decoder.norm), len(decoder.layers)).eval()


@torch.no_grad()
def mtp_logits(model, head, tokens, drafts, as_llama_cpp=False):
    """llama.cpp gives a head one more pair at the start: a state of zeros and the first token."""
    decoder = model.get_decoder()

    def run_head(states, next_tokens):
        length = next_tokens.shape[1]
        positions = torch.arange(1, length + 1)[None]
        angles = decoder.rotary_emb(states, positions)
        embeddings = decoder.embed_tokens(next_tokens)
        outputs = head(embeddings, states, angles, causal_mask(length), positions, None)
        return outputs, model.lm_head(outputs)

    states = decoder(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state
    if as_llama_cpp:
        return chained(run_head, nn.functional.pad(states, (0, 0, 1, 0)), tokens, drafts)
    return chained(run_head, states, tokens[1:], drafts)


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
    head = randomized(mtp_head(model))
    add_mtp_head(folder, model, head, stacked_experts)
    return Drafting(folder, None, partial(mtp_logits, model, head))


def _save_qwen3_5_moe(folder):
    """The published models have all experts of a layer in two tensors, as transformers has."""
    model = tiny_saver("qwen3_5_moe_text", **DELTA_NET, **QWEN_EXPERTS)(folder)
    save_file(model.state_dict(), folder / "model.safetensors")
    return model


HEADS = {
    "Qwen3.5": partial(_save_mtp, save_model=tiny_saver("qwen3_5_text", **DELTA_NET, **TIED)),
    # Qwen3.5 has a tensor for each of its head's experts. Qwen3.6 stacks them as the model's.
    "Qwen3.5 MoE": partial(_save_mtp, save_model=_save_qwen3_5_moe),
    "Qwen3.6 MoE": partial(_save_mtp, save_model=_save_qwen3_5_moe, stacked_experts=True),
    "Qwen3.5 with images": partial(_save_mtp, save_model=lambda folder: save_qwen3_5(folder)[0]),
    "Qwen3-Next": partial(
        _save_mtp, save_model=tiny_saver("qwen3_next", **DELTA_NET, **QWEN_EXPERTS)
    ),
    "GLM-4-MoE": partial(
        _save_mtp,
        save_model=tiny_saver("glm4_moe", use_qk_norm=True, attention_bias=True, **GROUPED_EXPERTS),
    ),
    "DeepSeek-V3": partial(
        _save_mtp, save_model=tiny_saver("deepseek_v3", q_lora_rank=64, **LATENT, **GROUPED_EXPERTS)
    ),
}
