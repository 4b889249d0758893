"""Measures the peak memory of a server on a made-up MXFP4 checkpoint with GPT-OSS-20B's sizes."""

import argparse
import json
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import torch
from safetensors.torch import save_file
from transformers import GptOssConfig

from server import launch
from work import WORK, Work, time_server

SIZES_20B = {"num_local_experts": 32, "num_hidden_layers": 24}
TINY = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 30_000, "num_hidden_layers": 2}


def _floats(*shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.bfloat16).uniform_(-0.02, 0.02)


def _layer(config: GptOssConfig) -> Iterator[tuple[str, torch.Tensor]]:
    width, inner, experts = config.hidden_size, config.intermediate_size, config.num_local_experts
    heads, kv = (
        n * config.head_dim for n in (config.num_attention_heads, config.num_key_value_heads)
    )
    linears = {"q": (heads, width), "k": (kv, width), "v": (kv, width), "o": (width, heads)}
    shapes = {f"self_attn.{name}_proj": shape for name, shape in linears.items()}
    for name, shape in (shapes | {"mlp.router": (experts, width)}).items():
        yield from ((f"{name}.weight", _floats(*shape)), (f"{name}.bias", _floats(shape[0])))
    yield "self_attn.sinks", _floats(config.num_attention_heads)
    for name in ("input", "post_attention"):
        yield f"{name}_layernorm.weight", 1 + _floats(width)
    for name, (outputs, inputs) in {"gate_up": (2 * inner, width), "down": (width, inner)}.items():
        groups, stem = (experts, outputs, inputs // 32), f"mlp.experts.{name}_proj"
        yield f"{stem}_blocks", torch.randint(2**62, (*groups, 2)).view(torch.uint8)
        yield f"{stem}_scales", torch.randint(118, 121, groups, dtype=torch.uint8)
        yield f"{stem}_bias", _floats(experts, outputs)


def write_checkpoint(folder: Path, **sizes: int) -> int:
    """Returns the bytes of its weights' files."""
    config = GptOssConfig(**sizes, architectures=["GptOssForCausalLM"], dtype="bfloat16")
    folder.mkdir()
    settings = config.to_dict() | {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(settings))
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        save_file(
            {name: _floats(config.vocab_size, config.hidden_size)}, folder / f"{name}.safetensors"
        )
    save_file({"model.norm.weight": 1 + _floats(config.hidden_size)}, folder / "norm.safetensors")
    layer = dict(_layer(config))
    for index in range(config.num_hidden_layers):
        own = {f"model.layers.{index}.{name}": tensor for name, tensor in layer.items()}
        save_file(own, folder / f"layer-{index:02}.safetensors")
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


def measure(folder: Path) -> tuple[int, float, float]:
    """Returns the peak resident bytes, the seconds to start, and decode's tokens a second."""
    flags = [str(folder), "--skip-tokenizer-init", "--max-model-len", "1024"]
    flags += ["--kv-cache-memory-bytes", str(128 << 20)]
    start, peaks = time.perf_counter(), {}
    with (
        launch(flags, folder / "log", {"VLLM_CACHE_ROOT": str(folder / "cache")}) as server,
        ThreadPoolExecutor(1) as waiting,
    ):

        def start_and_serve() -> tuple[float, float]:
            server.wait_until_ready()
            seconds = time.perf_counter() - start
            time_server(server, Work("Warm-up", prompt=128, output=8))
            return seconds, time_server(server, WORK["decode"])

        result = waiting.submit(start_and_serve)
        while not result.done():
            # Linux keeps each process's own peak, so none falls between two samples.
            with suppress(psutil.Error, OSError, IndexError):
                for process in server.processes():
                    status = Path(f"/proc/{process.pid}/status").read_text()
                    peaks[process.pid] = 1024 * int(status.split("VmHWM:")[1].split()[0])
            time.sleep(0.5)
        return sum(peaks[each.pid] for each in server.processes()), *result.result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=24, help="all take 25 GiB of disk")
    args = parser.parse_args()
    with TemporaryDirectory() as scratch:
        tiny, large = Path(scratch, "tiny"), Path(scratch, "large")
        write_checkpoint(tiny, **SIZES_20B | TINY)
        size = write_checkpoint(large, **SIZES_20B | {"num_hidden_layers": args.layers})
        base, *_ = measure(tiny)
        print(
            f"The files have {size / 1e9:.2f} GB. A tiny model's server peaks at {base / 1e9:.2f}."
        )
        for start in ("first", "second"):
            peak, seconds, rate = measure(large)
            print(
                f"The {start} start takes {seconds:.0f} s, and {(peak - base) / size:.3f} times "
                f"the files' bytes beyond that. It decodes {rate:.1f} tokens a second."
            )


if __name__ == "__main__":
    main()
