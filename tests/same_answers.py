"""Shows that a change leaves every answer as it was: in int8 to the bit, and in float to 1e-5.

Run `record FOLDER` before the change, and `compare FOLDER` after it, on the same instruction set.
"""

import argparse
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
import torch
from safetensors.torch import load_file
from vllm import SamplingParams

import conftest  # noqa: F401  (It sets the environment, before vLLM is imported.)
from support.engines import as_tensor, engine, quantize, random_prompts
from support.families import FAMILIES
from support.gguf_models import ORIGINALS, fixture
from support.images import picture, save_mllama, save_qwen2_vl
from support.plain import FirstChatGlm

FIXTURES = Path(__file__).with_name("fixtures")
TEXT = [{"prompt_token_ids": tokens} for tokens in random_prompts([1, 7, 40])]
TOLERANCE = 1e-5


def with_image(mark):
    return [*TEXT, {"prompt": f"{mark}<s>What?", "multi_modal_data": {"image": picture(84, 140)}}]


MODELS = {name: (tiny.save, TEXT) for name, tiny in FAMILIES.items()} | {
    "ChatGLM-6B": (
        FirstChatGlm.save,
        [{"prompt_token_ids": [*range(5, n), 2, 0]} for n in (6, 40)],
    ),
    "Mllama": (save_mllama, with_image("<|image|>")),
    "Qwen2-VL": (save_qwen2_vl, with_image("<|vision_start|><|image_pad|><|vision_end|>")),
}


def answers(folder, prompts, **options):
    """Returns greedy log-probabilities, and the tokens of seeded requests that ask for none."""
    params = partial(SamplingParams, max_tokens=6, detokenize=False, ignore_eos=True)
    sampled = params(temperature=0.7, top_k=50, top_p=0.9, min_p=0.01, seed=1)
    with engine(folder, **options) as llm:
        scored, drawn = (
            [result.outputs[0] for result in llm.generate(prompts, each, use_tqdm=False)]
            for each in (params(temperature=0, logprobs=-1), sampled)
        )
    logprobs = torch.cat([as_tensor(output.logprobs) for output in scored])
    return {"logprobs": logprobs, "tokens": torch.tensor([list(o.token_ids) for o in drawn])}


def converted(source):
    with TemporaryDirectory() as scratch:
        folder = quantize(source, Path(scratch, "int8"), calibration_tokens=256)
        return load_file(folder / "model-00001.safetensors")


def cases(root):
    """Yields each case's name, its tolerance, and the function that computes its tensors."""
    for name, (save, prompts) in MODELS.items():
        folder = root / name.replace("/", "-")
        if not folder.exists():
            folder.mkdir(parents=True)
            save(folder)
            quantize(folder, folder / "int8", calibration_tokens=256)
        yield f"{name} float", TOLERANCE, partial(answers, folder, prompts, dtype="float32")
        yield f"{name} int8", 0, partial(answers, folder / "int8", prompts, dtype="bfloat16")
        yield f"{name} conversion", 0, partial(converted, folder)
    options = {"skip_tokenizer_init": True, "dtype": "float32"}
    stored = {config.parent: TEXT for config in sorted(FIXTURES.glob("*/*/config.json"))}
    stored |= dict.fromkeys(map(fixture, ORIGINALS), TEXT[:2])  # Phi-3's context is short.
    for path, prompts in stored.items():
        yield str(path.relative_to(FIXTURES)), 0, partial(answers, path, prompts, **options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="", help="a part of the cases' names")
    args = parser.parse_args()
    failed = False
    for name, tolerance, compute in cases(args.folder):
        if args.only not in name:
            continue
        file, actual = args.folder / f"{name.replace('/', '-')}.pt", compute()
        if args.action == "record":
            torch.save(actual, file)
            continue
        expected = torch.load(file)
        errors = [(actual[key].double() - expected[key].double()).abs().max() for key in expected]
        error = torch.stack(errors).max().item()
        same = actual.keys() == expected.keys() and error <= tolerance
        failed |= not same
        print(f"{'Same' if same else 'CHANGED'}: {name}, by {error:g}", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
