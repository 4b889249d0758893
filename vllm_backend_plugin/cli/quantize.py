"""Write an int8 or 4-bit checkpoint that `vllm serve` loads with no flag."""

import argparse
import math
import os
import sys
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm_backend_errors import RefusalError
from vllm_backend_plugin.cli.options import add_loading_arguments, positive
from vllm_backend_plugin.conversion.evaluation.texts import Text
from vllm_backend_plugin.system import folders, own_files
from vllm_backend_plugin.system.sizes import in_mib

if TYPE_CHECKING:
    from vllm_backend_plugin.conversion.evaluation.scoring import AnyComparison
    from vllm_backend_plugin.conversion.source import Source

_MOST_NAMES_SHOWN = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a float model: its folder, or its name on the hub")
    add("out", metavar="OUT", type=Path, help="the folder to write")
    add("--bits", type=int, choices=[8, 4], default=8, help="of each weight (default: 8)")
    add("--replace", action="store_true", help="replace an earlier result of this command")
    add(
        "--calibration",
        metavar="FILE",
        type=Path,
        help="plain text or JSON records (default: built in)",
    )
    add(
        "--calibration-tokens",
        metavar="N",
        type=positive,
        default=8192,
        help="use the first N (default: 8192)",
    )
    add("--alpha", type=_alpha, default=0.5, help="0 to 1, search or off (default: 0.5)")
    add("--activations", choices=["per-token", "per-tensor"], default="per-token")
    add("--rotation", action=argparse.BooleanOptionalAction, default=True)
    add("--wide-rotation", action="store_true", help="more accurate, but for no more ranks")
    add(
        "--keep-float",
        metavar="PATTERN",
        action="append",
        default=[],
        help="such as lm_head or '*.down_proj'; may be repeated",
    )
    add(
        "--keep-int8",
        metavar="PATTERN",
        action="append",
        default=[],
        help="with --bits 4, linears that keep 8 bits; may be repeated",
    )
    add("--layout", choices=["own", "mlu"], default="own", help="mlu is vllm-mlu's")
    add("--tensor-parallel-size", metavar="N", type=positive, default=1, help="that it must suit")
    add_loading_arguments(parser)


def run(args: argparse.Namespace) -> None:
    if args.layout == "mlu" and (args.rotation or args.keep_float):
        raise RefusalError("--layout mlu needs --no-rotation, and has no room for --keep-float.")
    if args.bits == 4 and (args.layout == "mlu" or args.activations == "per-tensor"):
        raise RefusalError("--bits 4 has no --layout mlu, and no --activations per-tensor.")
    if args.wide_rotation and (args.bits == 4 or not args.rotation):
        raise RefusalError("--wide-rotation goes with neither --bits 4 nor --no-rotation.")
    if args.keep_int8 and args.bits == 8:
        raise RefusalError("--keep-int8 needs --bits 4.")
    if Path(args.model).is_dir() and not Path(args.model, "config.json").exists():
        raise RefusalError(
            f"{args.model} has no config.json. Name a model in the Hugging Face layout."
        )
    text = args.calibration and Text.read(args.calibration, most_tokens=args.calibration_tokens)
    out = args.out.resolve()
    _check_destination(out, args)
    out.parent.mkdir(parents=True, exist_ok=True)
    with folders.locked(out, partial(print, f"Waiting for {out} to be written.", file=sys.stderr)):
        _check_destination(out, args)
        _write(out, text, args)


def _write(out: Path, text: Text | None, args: argparse.Namespace) -> None:
    from vllm_backend_plugin.conversion.convert import convert
    from vllm_backend_plugin.conversion.recipe import USUAL_ROTATION, WIDE_ROTATION, Recipe
    from vllm_backend_plugin.conversion.report import Accuracy
    from vllm_backend_plugin.conversion.source import Source

    # What we write is in the Hugging Face layout, so it starts from that of a model that has two.
    layout: dict[str, Any] = dict.fromkeys(["config_format", "load_format", "tokenizer_mode"], "hf")
    source = Source(
        args.model,
        args.revision,
        **layout,
        trust_remote_code=args.trust_remote_code,
        dtype=args.dtype,
    )
    _require_convertible(source, args.bits, text)
    rotation = WIDE_ROTATION if args.wide_rotation else USUAL_ROTATION
    recipe = Recipe(
        alpha=args.alpha,
        activations=args.activations.replace("-", "_"),
        largest_rotation=rotation if args.rotation else 1,
        keep_float=tuple(args.keep_float),
        mlu_layout=args.layout == "mlu",
        ranks=args.tensor_parallel_size,
        calibration_tokens=args.calibration_tokens,
        bits=args.bits,
        keep_int8=tuple(args.keep_int8),
    )

    def fill(folder: Path) -> "AnyComparison":
        comparison = convert(source, folder, recipe, text, standalone=True)
        _check_destination(out, args)  # the user may have put a file there since
        return comparison

    result = folders.write_whole(out, fill, replace=args.replace)
    print(f"Wrote {args.out}: {in_mib(folders.size(out))}.")
    accuracy, agreement = Accuracy.of(result), getattr(result, "top_token_agreement", None)
    agreeing = "" if agreement is None else f", and {agreement:.1%} of top tokens agree"
    print(f"On {result.tokens} held-out tokens, the {accuracy}{agreeing}.")
    if warning := accuracy.warning(args.model, args.bits):
        print(f"warning: {warning}", file=sys.stderr)


def _require_convertible(source: "Source", bits: int, text: Text | None) -> None:
    from vllm.engine.arg_utils import EngineArgs

    from vllm_backend_models.families import transcribes
    from vllm_backend_plugin.conversion.convert import require_float
    from vllm_backend_plugin.startup.arguments import checked_config, require_json_files
    from vllm_backend_plugin.startup.verdict import Verdict
    from vllm_backend_plugin.weights.schemes.config import METHOD, METHOD_4_BITS

    arguments = EngineArgs(**asdict(source), quantization=METHOD_4_BITS if bits == 4 else METHOD)
    require_json_files(arguments)
    require_float(source)
    config = checked_config(arguments)
    if text and transcribes(config.model_config.hf_config):
        raise RefusalError(f"Text cannot calibrate {source.model}. Leave out --calibration.")
    Verdict(config, converts_here=True).require_servable()


def _check_destination(out: Path, args: argparse.Namespace) -> None:
    if not out.exists():
        return
    if not out.is_dir():
        raise RefusalError(f"{out} is a file. Name a folder.")
    if os.path.ismount(out) or Path.cwd().is_relative_to(out):
        raise RefusalError(
            f"{out} is in use as a mount or as the current folder. Name one inside it."
        )
    if not any(out.iterdir()):
        return
    if not args.replace:
        raise RefusalError(f"{out} exists. Name another folder, or add --replace.")
    if Path(args.model).resolve().is_relative_to(out):
        raise RefusalError(f"Replacing {out} would delete the float model. Name another folder.")
    if not own_files.is_conversion(out):
        raise RefusalError(
            f"{out} holds no checkpoint that this command wrote, so it is not replaced. "
            "Name another folder."
        )
    if names := own_files.users_files(out, _local_folder(args.model, args.revision)):
        shown = ", ".join(names[:_MOST_NAMES_SHOWN])
        others = len(names) - _MOST_NAMES_SHOWN
        raise RefusalError(
            f"Replacing {out} would delete more than its checkpoint: {shown}"
            f"{f' and {others} more' if others > 0 else ''}. Move that out, or name another folder."
        )


def _local_folder(model: str, revision: str | None) -> Path | None:
    """Finds the model's files on this machine, without asking the hub."""
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(model, "config.json", revision=revision)
    return Path(config).parent if isinstance(config, str) else None


def _alpha(text: str) -> float | str:
    if text in ("search", "off"):
        return text
    try:
        alpha = float(text)
    except ValueError:
        alpha = math.nan
    if not 0 <= alpha <= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to 1, search or off")
    return alpha
