"""The tiny embedders and rerankers that the files in fixtures/gguf-encoders were made from."""

import copy
from dataclasses import dataclass, field
from pathlib import Path

from transformers import AutoConfig, AutoModel, AutoModelForCausalLM
from transformers import AutoModelForSequenceClassification as AutoClassifier

from support.gguf_models import TOKENS, _values

FIXTURES = Path(__file__).parents[1] / "fixtures" / "gguf-encoders"
PAIR = "Who doesn't jump?", "The quick brown fox, and so on."
DENSE = {"2_Dense": (96, 64), "3_Dense": (64, 96)}
"""The shapes of the layers that follow EmbeddingGemma's pooling."""

_SIZES = {"vocab_size": TOKENS, "hidden_size": 64, "intermediate_size": 96}
_SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 256}
_ROBERTA = {"type_vocab_size": 1, "pad_token_id": 1, "layer_norm_eps": 1e-5}
_MODERN = {"local_attention": 16, "global_attn_every_n_layers": 2, "classifier_pooling": "cls"}
_MODERN |= {"layer_norm_eps": 1e-5}  # as published, since llama.cpp needs it
_MODERN |= {f"{role}_token_id": 1 for role in ("pad", "bos", "eos", "cls", "sep")}
_DECODER = {"num_key_value_heads": 2, "head_dim": 16, "tie_word_embeddings": True}
_GEMMA = _DECODER | {"use_bidirectional_attention": True, "query_pre_attn_scalar": 16}
_GEMMA |= {"sliding_window": 16, "num_hidden_layers": 6}  # The last sees the whole text.
_GEMMA |= {"bos_token_id": 1, "eos_token_id": 2}
_ONE_LABEL = {"num_labels": 1}


@dataclass(frozen=True)
class Encoder:
    model_type: str
    tokenizer: str
    pooling: str | None
    """sentence-transformers' name for an embedder's mode, or None for a classifier."""
    options: dict = field(default_factory=dict)

    def model(self):
        config = AutoConfig.for_model(self.model_type, **copy.deepcopy(_SIZES | self.options))
        classifier = AutoModelForCausalLM if self.model_type == "qwen3" else AutoClassifier
        kind = AutoModel if self.pooling else classifier
        model = kind.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
        for name, parameter in model.named_parameters():
            parameter.data = on_grid(name, parameter.shape)
        return model


def on_grid(name, shape):
    return _values(name, shape, [0, 1, 1, 2, 2, 3, 4, 5, 6, 7], 8)


ENCODERS = {
    "bert": Encoder("bert", "wordpiece", "mean"),
    "bert-reranker": Encoder("bert", "wordpiece", None, _ONE_LABEL),
    "distilbert-classifier": Encoder(
        "distilbert", "wordpiece", None, {"hidden_dim": 96, "num_labels": 3}
    ),
    "xlm-roberta": Encoder("xlm-roberta", "unigram", "cls", _ROBERTA),
    "xlm-roberta-reranker": Encoder("xlm-roberta", "unigram", None, _ROBERTA | _ONE_LABEL),
    "nomic-bert": Encoder("nomic_bert", "wordpiece", "mean", {"max_position_embeddings": 2048}),
    "modern-bert": Encoder("modernbert", "modern-bert", "mean", _MODERN),
    "modern-bert-reranker": Encoder("modernbert", "modern-bert", None, _MODERN | _ONE_LABEL),
    "qwen3-reranker": Encoder("qwen3", "qwen2", None, _DECODER | {"vocab_size": TOKENS + 2}),
    "embedding-gemma": Encoder("gemma3_text", "sentencepiece", "mean", _GEMMA),
}


def fixture(name):
    return FIXTURES / f"{name}-Q4_0.gguf"
