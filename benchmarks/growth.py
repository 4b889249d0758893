"""How time and memory grow with the context and the concurrency; and how long a start takes."""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median

from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from server import serve
from work import Work, time_server

# In order of the memory that they need, since a server keeps the pages that it has touched.
SERIES = (
    (
        Work("Prefill, 400 tokens", prompt=400, output=0),
        Work("Decode after 384 tokens", prompt=0, output=64, context=384),
        Work("Prefill, 4,000 tokens", prompt=4000, output=0),
        Work("Decode after 3,840 tokens", prompt=0, output=64, context=3840),
    ),
    (
        Work("4 at once, 64 in and 64 out", prompt=64, output=64, requests=4),
        Work("40 at once, 64 in and 64 out", prompt=64, output=64, requests=40),
    ),
)


def save_tiny_float_model(like: str, folder: Path) -> None:
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 64}
    config = AutoConfig.from_pretrained(like, num_attention_heads=1, num_key_value_heads=1, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(like).save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--first-start", action="store_true", help="begin with an untimed start")
    args = parser.parse_args()
    quantized = [args.model, "--quantization", "smoothquant"]
    starts: dict[str, list[float]] = {"tiny": [], "quantized": []}

    with tempfile.TemporaryDirectory() as scratch:
        log, tiny = Path(scratch, "server.log"), Path(scratch, "tiny")
        save_tiny_float_model(args.model, tiny)
        if args.first_start:
            with serve(quantized, log):
                pass
        print("| Work | Milliseconds a token | Memory after it, GiB (PSS) |\n|---|---|---|")
        for series in SERIES:
            for name, arguments in (("tiny", [str(tiny)]), ("quantized", quantized)):
                begun = time.perf_counter()
                with serve(arguments, log) as server:
                    starts[name].append(time.perf_counter() - begun)
                    for work in series if name == "quantized" else ():
                        each = 1000 / time_server(server, work)
                        print(f"| {work.name} | {each:.1f} | {server.memory() / 2**30:.2f} |")
    for name, seconds in starts.items():
        print(f"The {name} model is ready after {median(seconds):.1f} s.")


if __name__ == "__main__":
    main()
