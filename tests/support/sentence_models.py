"""Checkpoints with sentence-transformers' files, and that library as their oracle."""

import json
import shutil
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModel, AutoTokenizer

from support.checkpoints import random_values

HELD_OUT = (Path(__file__).parent / "held_out.txt").read_text()
TEXTS = ["Bees dance to show where the flowers are.", "Hi", "", HELD_OUT[:300]]
PROMPTS = {"prompts": {"query": "Find this: ", "passage": "A passage: "}}
WITH_PROMPT = PROMPTS | {"default_prompt_name": "query"}
WHOLE_PROMPTS = {"max_num_batched_tokens": 512, "max_logprobs": 20, "dtype": "float32"}
WIDTH = 32


def write(folder, files):
    """Each value is JSON, or the tensors of a safetensors file. None deletes the file."""
    for name, content in files.items():
        (file := folder / name).parent.mkdir(parents=True, exist_ok=True)
        file.unlink(missing_ok=True)
        if name.endswith(".safetensors") and isinstance(content, dict):
            save_file(content, file)
        elif content is not None:
            file.write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def copy_of(name, folder, files=None):
    wanted = ["*.json", "vocab.txt", "model.safetensors"]
    shutil.copytree(snapshot_download(name, allow_patterns=wanted), folder, dirs_exist_ok=True)
    return write(folder, files or {})


def save_bert(folder, tokenizer, kind=AutoModel, **options):
    """It has random weights, and the tokenizer of the model that is named."""
    tokenizer = AutoTokenizer.from_pretrained(tokenizer)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 64, "num_attention_heads": 2}
    config = AutoConfig.for_model("bert", num_hidden_layers=1, **sizes | options)
    model = kind.from_config(config)
    for name, parameter in model.named_parameters():
        parameter.data = random_values(name, parameter.shape)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def modules(*layers, **pooling):
    """Returns the files of a Transformer, a Pooling, and each layer: (kind, config, weights)."""
    listed = [("Transformer", ""), ("Pooling", "1_Pooling")]
    files = {"1_Pooling/config.json": {"word_embedding_dimension": WIDTH} | pooling}
    for index, (kind, config, weights) in enumerate(layers):
        listed.append((kind, path := f"head/{index}"))
        files[f"{path}/config.json"] = config
        files[f"{path}/model.safetensors"] = weights or None
    return files | listing(*listed)


def listing(*kinds_and_paths):
    entries = [
        {"name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (kind, path) in enumerate(kinds_and_paths)
    ]
    return {"modules.json": entries}


def dense(inputs, outputs, activation=None, **config):
    shapes = {"linear.weight": (outputs, inputs)}
    if config.get("bias", True):
        shapes["linear.bias"] = (outputs,)
    if config.get("use_residual") and inputs != outputs:
        shapes["residual.weight"] = (outputs, inputs)
    if activation:
        config["activation_function"] = f"torch.nn.modules.{activation}"
    config |= {"in_features": inputs, "out_features": outputs}
    return "Dense", config, {name: random_values(name, shape) for name, shape in shapes.items()}


def layer_norm(width):
    weights = {name: random_values(name, (width,)) for name in ("norm.weight", "norm.bias")}
    return "LayerNorm", {"dimension": width}, weights


NORMALIZE, DROPOUT = ("Normalize", {}, None), ("Dropout", {"dropout": 0.5}, None)


def embedder(model, **options):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(model), device="cpu", **options)


def reranker(model, **options):
    from sentence_transformers import CrossEncoder

    return CrossEncoder(str(model), device="cpu", **options)


def embed(llm, texts=TEXTS, **options):
    results = llm.embed(texts, use_tqdm=False, **options)
    return torch.tensor([each.outputs.embedding for each in results])


def score(llm, query, documents, **options):
    return [each.outputs.score for each in llm.score(query, documents, use_tqdm=False, **options)]


def difference(actual, expected):
    actual, expected = torch.as_tensor(actual), torch.as_tensor(expected)
    assert actual.shape == expected.shape
    return (actual - expected).abs().max().item()
