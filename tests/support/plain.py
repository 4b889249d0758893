"""The families that transformers lacks, written plainly, in float64, with no cache."""

import json
from types import SimpleNamespace

import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional

from support.checkpoints import TINY, VOCABULARY, random_values, save_tokenizer


class Plain(nn.Module):
    """Its parts are `self[the checkpoint's name]`."""

    def __init__(self, config):
        super().__init__()
        self.c, self.names, self.parts = SimpleNamespace(**config), [], nn.ModuleList()
        self.build(self.c)

    def __getitem__(self, name):
        return self.parts[self.names.index(name)]

    def add(self, name, part):
        self.names.append(name)
        self.parts.append(part)
        for kind, parameter in part.named_parameters():
            parameter.data = random_values(kind, parameter.shape)

    def add_head(self, name, embedding, tied):
        self.add(name, nn.Linear(self[embedding].embedding_dim, VOCABULARY, bias=False))
        if tied:
            self[name].weight = self[embedding].weight

    def forward(self, batch, use_cache):
        return SimpleNamespace(logits=self.logits(self.c, batch[0])[None])

    @classmethod
    def save(cls, folder, **options):
        """Returns the oracle."""
        torch.manual_seed(0)
        model = cls(cls.CONFIG | options)
        tensors = {}
        for name, parameter in model.parts.named_parameters():
            index, _, kind = name.partition(".")
            tensors[f"{model.names[int(index)]}.{kind}"] = parameter.bfloat16()
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(cls.CONFIG | options))
        save_tokenizer(folder)
        return model.double()


def turn(x, theta, neighbours=False, positions=None):
    """Rotary, on all of [tokens, heads, size]."""
    size = x.shape[-1]
    positions = torch.arange(len(x)) if positions is None else positions
    angles = positions[:, None, None] / theta ** (torch.arange(0, size, 2).double() / size)
    parts = (x[..., ::2], x[..., 1::2]) if neighbours else x.chunk(2, dim=-1)
    turned = torch.complex(*parts) * torch.exp(1j * angles)
    return torch.stack([turned.real, turned.imag], dim=-1 if neighbours else -2).flatten(-2)


def attend(query, key, value, seen_by_all=0):
    key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], dim=1) for t in (key, value))
    visible = torch.ones(len(query), len(query)).tril().bool()
    visible[:, :seen_by_all] = True
    scores = torch.einsum("qhd,khd->hqk", query, key) / query.shape[-1] ** 0.5
    weights = scores.masked_fill(~visible, -torch.inf).softmax(dim=-1)
    return torch.einsum("hqk,khd->qhd", weights, value).flatten(1)


def swiglu(x):
    gate, up = x.chunk(2, dim=-1)
    return functional.silu(gate) * up


SPECIAL_TOKENS = {"bos_token_id": 0, "eos_token_id": 1, "torch_dtype": "bfloat16"}


class MiniCpm(Plain):
    CONFIG = TINY | {
        "architectures": ["MiniCPMForCausalLM"],
        "auto_map": {"AutoConfig": "configuration_minicpm.MiniCPMConfig"},  # not to be needed
        "torch_dtype": "bfloat16",
        "rms_norm_eps": 1e-5,
        "rope_scaling": None,
        "scale_emb": 12,
        "scale_depth": 1.4,
        "dim_model_base": 96,
    }

    def build(self, c):
        width, kv = c.hidden_size, c.hidden_size // c.num_attention_heads * c.num_key_value_heads
        self.add("model.embed_tokens", nn.Embedding(VOCABULARY, width))
        for i in range(c.num_hidden_layers):
            for name, sizes in {
                "self_attn.q": (width, width),
                "self_attn.k": (width, kv),
                "self_attn.v": (width, kv),
                "self_attn.o": (width, width),
                "mlp.gate": (width, c.intermediate_size),
                "mlp.up": (width, c.intermediate_size),
                "mlp.down": (c.intermediate_size, width),
            }.items():
                self.add(f"model.layers.{i}.{name}_proj", nn.Linear(*sizes, bias=False))
            for name in ("input", "post_attention"):
                self.add(f"model.layers.{i}.{name}_layernorm", nn.RMSNorm(width, c.rms_norm_eps))
        self.add("model.norm", nn.RMSNorm(width, c.rms_norm_eps))
        self.add_head("lm_head", "model.embed_tokens", tied=True)

    def logits(self, c, tokens):
        x = self["model.embed_tokens"](tokens) * c.scale_emb
        size, scale = (
            c.hidden_size // c.num_attention_heads,
            c.scale_depth / c.num_hidden_layers**0.5,
        )
        for layer in (f"model.layers.{i}" for i in range(c.num_hidden_layers)):
            h = self[f"{layer}.input_layernorm"](x)
            q, k, v = (self[f"{layer}.self_attn.{p}_proj"](h).view(len(x), -1, size) for p in "qkv")
            x = x + scale * self[f"{layer}.self_attn.o_proj"](attend(turn(q, 1e4), turn(k, 1e4), v))
            h = self[f"{layer}.post_attention_layernorm"](x)
            h = functional.silu(self[f"{layer}.mlp.gate_proj"](h)) * self[f"{layer}.mlp.up_proj"](h)
            x = x + scale * self[f"{layer}.mlp.down_proj"](h)
        return self["lm_head"](self["model.norm"](x) * c.dim_model_base / c.hidden_size)


class ChatGlm(Plain):
    CONFIG = SPECIAL_TOKENS | {
        "architectures": ["ChatGLMModel"],
        "model_type": "chatglm",
        "padded_vocab_size": VOCABULARY,
        "num_layers": 3,
        "hidden_size": 128,
        "ffn_hidden_size": 192,
        "num_attention_heads": 4,
        "kv_channels": 32,
        "multi_query_attention": True,
        "multi_query_group_num": 2,
        "seq_length": 256,
        "layernorm_epsilon": 1e-5,
        "rmsnorm": True,
        "add_qkv_bias": True,
        "add_bias_linear": False,
        "apply_residual_connection_post_layernorm": False,
        "original_rope": True,
        "rope_ratio": 50,
        "tie_word_embeddings": False,
    }

    def build(self, c):
        width, norm = c.hidden_size, nn.RMSNorm if c.rmsnorm else nn.LayerNorm
        qkv = width + 2 * c.multi_query_group_num * c.kv_channels
        self.add("transformer.embedding.word_embeddings", nn.Embedding(VOCABULARY, width))
        for layer in (f"transformer.encoder.layers.{i}" for i in range(c.num_layers)):
            for name, part in {
                "input_layernorm": norm(width, c.layernorm_epsilon),
                "self_attention.query_key_value": nn.Linear(width, qkv),
                "self_attention.dense": nn.Linear(width, width, c.add_bias_linear),
                "post_attention_layernorm": norm(width, c.layernorm_epsilon),
                "mlp.dense_h_to_4h": nn.Linear(width, 2 * c.ffn_hidden_size, c.add_bias_linear),
                "mlp.dense_4h_to_h": nn.Linear(c.ffn_hidden_size, width, c.add_bias_linear),
            }.items():
                self.add(f"{layer}.{name}", part)
        self.add("transformer.encoder.final_layernorm", norm(width, c.layernorm_epsilon))
        self.add_head("transformer.output_layer", "transformer.embedding.word_embeddings", False)

    def logits(self, c, tokens):
        def half_turned(heads):
            first, rest = heads.chunk(2, dim=-1)
            return torch.cat([turn(first, 1e4 * c.rope_ratio, neighbours=True), rest], dim=-1)

        x = self["transformer.embedding.word_embeddings"](tokens)
        counts = [c.num_attention_heads, c.multi_query_group_num, c.multi_query_group_num]
        after_norm = c.apply_residual_connection_post_layernorm
        for layer in (f"transformer.encoder.layers.{i}" for i in range(c.num_layers)):
            h = self[f"{layer}.input_layernorm"](x)
            qkv = self[f"{layer}.self_attention.query_key_value"](h)
            q, k, v = qkv.view(len(x), -1, c.kv_channels).split(counts, dim=1)
            attended = attend(half_turned(q), half_turned(k), v)
            x = (h if after_norm else x) + self[f"{layer}.self_attention.dense"](attended)
            h = self[f"{layer}.post_attention_layernorm"](x)
            inner = swiglu(self[f"{layer}.mlp.dense_h_to_4h"](h))
            x = (h if after_norm else x) + self[f"{layer}.mlp.dense_4h_to_h"](inner)
        return self["transformer.output_layer"](self["transformer.encoder.final_layernorm"](x))


class OpenElm(Plain):
    CONFIG = SPECIAL_TOKENS | {
        "architectures": ["OpenELMForCausalLM"],
        "model_type": "openelm",
        "auto_map": {"AutoConfig": "configuration_openelm.OpenELMConfig"},  # not to be needed
        "vocab_size": VOCABULARY,
        "model_dim": 128,
        "num_transformer_layers": 3,
        "head_dim": 32,
        "num_query_heads": [2, 4, 12],
        "num_kv_heads": [1, 2, 6],
        "ffn_multipliers": [0.5, 1.15, 2.1],
        "ffn_dim_divisor": 64,
        "ffn_with_glu": True,
        "activation_fn_name": "swish",
        "normalization_layer_name": "rms_norm",
        "normalize_qk_projections": True,
        "max_context_length": 256,
        "rope_freq_constant": 5000,
        "share_input_output_layers": True,
    }
    INNER = 64, 192, 256  # 147.2 is nearest to 128, but would lose more than a tenth there

    def build(self, c):
        width, size = c.model_dim, c.head_dim
        self.add("transformer.token_embeddings", nn.Embedding(VOCABULARY, width))
        for i, (heads, kv) in enumerate(zip(c.num_query_heads, c.num_kv_heads, strict=True)):
            for name, part in {
                "attn_norm": nn.RMSNorm(width, 1e-6),
                "attn.qkv_proj": nn.Linear(width, (heads + 2 * kv) * size, bias=False),
                "attn.q_norm": nn.RMSNorm(size, 1e-6),
                "attn.k_norm": nn.RMSNorm(size, 1e-6),
                "attn.out_proj": nn.Linear(heads * size, width, bias=False),
                "ffn_norm": nn.RMSNorm(width, 1e-6),
                "ffn.proj_1": nn.Linear(width, (1 + c.ffn_with_glu) * self.INNER[i], bias=False),
                "ffn.proj_2": nn.Linear(self.INNER[i], width, bias=False),
            }.items():
                self.add(f"transformer.layers.{i}.{name}", part)
        self.add("transformer.norm", nn.RMSNorm(width, 1e-6))
        self.add_head("lm_head", "transformer.token_embeddings", c.share_input_output_layers)

    def logits(self, c, tokens):
        x = self["transformer.token_embeddings"](tokens)
        for i, (heads, kv) in enumerate(zip(c.num_query_heads, c.num_kv_heads, strict=True)):
            layer = f"transformer.layers.{i}"
            qkv = self[f"{layer}.attn.qkv_proj"](self[f"{layer}.attn_norm"](x))
            q, k, v = qkv.view(len(x), -1, c.head_dim).split([heads, kv, kv], dim=1)
            q = turn(self[f"{layer}.attn.q_norm"](q), c.rope_freq_constant)
            k = turn(self[f"{layer}.attn.k_norm"](k), c.rope_freq_constant)
            x = x + self[f"{layer}.attn.out_proj"](attend(q, k, v))
            h = self[f"{layer}.ffn.proj_1"](self[f"{layer}.ffn_norm"](x))
            x = x + self[f"{layer}.ffn.proj_2"](swiglu(h) if c.ffn_with_glu else functional.silu(h))
        return self["lm_head"](self["transformer.norm"](x))


class FirstChatGlm(Plain):
    CONFIG = SPECIAL_TOKENS | {
        "architectures": ["ChatGLMModel"],
        "model_type": "chatglm",
        "vocab_size": VOCABULARY,
        "num_layers": 3,
        "hidden_size": 128,
        "inner_hidden_size": 192,
        "num_attention_heads": 4,
        "max_sequence_length": 256,
        "layernorm_epsilon": 1e-5,
        "position_encoding_2d": True,
        "gmask_token_id": 2,
        "mask_token_id": 258,
    }

    def build(self, c):
        width = c.hidden_size
        self.add("transformer.word_embeddings", nn.Embedding(VOCABULARY, width))
        for i in range(c.num_layers):
            for name, part in {
                "input_layernorm": nn.LayerNorm(width),
                "attention.query_key_value": nn.Linear(width, 3 * width),
                "attention.dense": nn.Linear(width, width),
                "post_attention_layernorm": nn.LayerNorm(width),
                "mlp.dense_h_to_4h": nn.Linear(width, c.inner_hidden_size),
                "mlp.dense_4h_to_h": nn.Linear(c.inner_hidden_size, width),
            }.items():
                self.add(f"transformer.layers.{i}.{name}", part)
        self.add("transformer.final_layernorm", nn.LayerNorm(width))
        self.add_head("lm_head", "transformer.word_embeddings", tied=False)

    def logits(self, c, tokens):
        mask, context = (tokens.tolist().index(t) for t in (c.gmask_token_id, c.bos_token_id))
        generated = len(tokens) - context
        first = torch.tensor([*range(context), *[mask] * generated])
        second = torch.tensor([*[0] * context, *range(1, generated + 1)])

        def turned(heads):
            halves = zip(heads.chunk(2, dim=-1), (first, second), strict=True)
            return torch.cat([turn(half, 1e4, positions=p) for half, p in halves], dim=-1)

        x, alpha = self["transformer.word_embeddings"](tokens), (2 * c.num_layers) ** 0.5
        for layer in (f"transformer.layers.{i}" for i in range(c.num_layers)):
            h = self[f"{layer}.input_layernorm"](x)
            qkv = self[f"{layer}.attention.query_key_value"](h)
            q, k, v = qkv.view(len(x), c.num_attention_heads, -1).chunk(3, dim=-1)
            x = alpha * h + self[f"{layer}.attention.dense"](
                attend(turned(q), turned(k), v, context)
            )
            h = self[f"{layer}.post_attention_layernorm"](x)
            inner = functional.gelu(self[f"{layer}.mlp.dense_h_to_4h"](h), approximate="tanh")
            x = alpha * h + self[f"{layer}.mlp.dense_4h_to_h"](inner)
        return self["lm_head"](self["transformer.final_layernorm"](x))
