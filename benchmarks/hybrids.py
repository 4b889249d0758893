"""Each recurrent mixer over a long context, in made-up layers of a published model's sizes."""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from recurrent import TOKENIZER, time_growth
from server import NO_DRAFTS, serve

QWEN3_5_0_8B = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248_320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}
_FEW = {"num_hidden_layers": 4, "vocab_size": 49_152, "max_position_embeddings": 32_768}
MIXERS: dict[str, dict[str, Any]] = {
    "Gated delta net": QWEN3_5_0_8B | _FEW | {"layer_types": ["linear_attention"] * 4},
    "Mamba2": _FEW
    | {"model_type": "granitemoehybrid", "layer_types": ["mamba"] * 4, "num_local_experts": 0}
    | {"hidden_size": 1536, "shared_intermediate_size": 4096, "num_attention_heads": 12}
    | {"mamba_n_heads": 48, "mamba_d_state": 128},
    "Short convolution": _FEW
    | {"model_type": "lfm2", "layer_types": ["conv"] * 4}
    | {"hidden_size": 1024, "intermediate_size": 6656, "num_attention_heads": 16}
    | {"conv_dim": 1024, "block_dim": 1024},
}


def write_checkpoint(folder: Path, settings: dict[str, Any]) -> None:
    config = AutoConfig.for_model(**settings)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", type=Path, help="only write a whole Qwen3.5-0.8B, for speed.py")
    if folder := parser.parse_args().write:
        write_checkpoint(folder, QWEN3_5_0_8B)
        return
    for name, settings in MIXERS.items():
        with TemporaryDirectory() as scratch:
            write_checkpoint(Path(scratch), settings)
            flags = [scratch, "--quantization", "smoothquant", "--max-model-len", "20608"]
            flags += ["--kv-cache-memory-bytes", "128M"]
            environment = {"VLLM_CACHE_ROOT": f"{scratch}/cache"}
            with serve([*flags, *NO_DRAFTS], Path(scratch, "log"), environment) as server:
                print(f"\n{name}")
                time_growth(server)


if __name__ == "__main__":
    main()
